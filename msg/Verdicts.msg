# The ids of the tracks that the scorer has ended.
int64[] ended
