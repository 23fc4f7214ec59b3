# A change in the state of one candidate.
string NEW=new                  # The candidate qualifies for a query. `crop` is set.
string BETTER_VIEW=better_view  # A better view qualifies for another query. `crop` is set.
string MERGED=merged            # The candidate is the same object as `into`, and its id is no longer used.
string RETIRED=retired          # The candidate was evicted from memory. It stays listed, and can be re-identified.
string APPEARED=appeared        # Its position was free space in an earlier run of the store.
string MOVED=moved              # Its position differs from that in an earlier run. It keeps its id and name.
string GONE=gone                # Its position in an earlier run is now free space.

std_msgs/Header header  # The header of the frame on which the event occurred.
string event
int64 id
float64 score
int64 into
Crop crop

# For APPEARED, MOVED and GONE: x, y, z in metres in the fixed frame, or empty.
string fixed_frame
float64[<=3] from_position
float64[<=3] to_position
