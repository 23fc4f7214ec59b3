# Regions of one image, best first. Each array holds one row per proposal, flattened.
std_msgs/Header header
FrameInfo frame       # All zero when the proposer runs alone on a camera.
uint32 width          # Of the image, in pixels.
uint32 height
float64[] boxes       # x, y, width and height in the image's pixels.
float64[] scores
uint8[] masks         # 24x24 bits, row by row, stretched over the box.
float32[] embeddings  # 64 values; zeros if the proposal method has no embedding.
Model model
