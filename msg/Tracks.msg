# The regions that are tracked on one frame. Each array holds one row per track, flattened.
std_msgs/Header header
FrameInfo frame
bool key                  # Whether this frame was also published as a KeyFrame.
float64[9] camera_motion  # The 3x3 homography from the previous frame's pixels to this one's.
int64[] ids               # The epoch is in the upper 32 bits.
float64[] boxes           # x, y, width and height in the camera's pixels.
uint8[] masks             # 24x24 bits, row by row, stretched over the box.
float32[] features        # The 13 values of kod_proposals.tracking.tracks.FEATURES.
float32[] appearances     # 128 values.
uint8[] proposed          # 1 if a proposal started or confirmed the track since the previous frame.
float64[] scores          # Empty until the scorer has processed the message.
Model model               # The model of the latest proposals.
