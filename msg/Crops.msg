# The best view of every listed candidate, best candidate first.
Crop[] crops
