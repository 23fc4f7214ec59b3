# A candidate's location in the fixed frame, estimated from all its views. In metres.
string frame_id               # Empty if it has no location.
geometry_msgs/Point position
geometry_msgs/Vector3 size
float64 error
