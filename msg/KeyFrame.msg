# The source image for proposals and crops. Exactly one of `image` and `compressed` is set.
FrameInfo frame
sensor_msgs/Image image
sensor_msgs/CompressedImage compressed
