# Identifies the frame that a message refers to. The tracker numbers the frames that it receives.
uint32 epoch    # Changes when the tracker restarts.
int64 number
float64 time    # Seconds since the epoch's first frame. Increases even if the header stamps do not.
