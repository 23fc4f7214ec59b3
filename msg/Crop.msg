# One view of a candidate. Both images carry the header of the frame that they were cropped from.
int64 id
float64[4] box                     # The object: x, y, width and height in that frame's pixels.
int32[4] crop_box                  # The crop, including its margin, in the same format.
sensor_msgs/CompressedImage image  # JPEG.
sensor_msgs/CompressedImage mask   # PNG of the crop's size, 255 on the object.

# In the camera's optical frame at that time. Each is x, y, z, or empty where it is unknown.
float64[<=3] bearing               # A unit vector. Requires camera_info.
float64[<=3] position              # The centre of the visible surface, in metres. Also requires depth.
float64[<=3] size                  # In metres. Also requires depth.

int64 view                         # Identifies this view in SetName and Split.
string camera                      # The camera's name. Empty if there is only one camera.
