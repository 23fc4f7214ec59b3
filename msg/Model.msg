# Identifies the proposer's model to the later stages. The fields are empty if it is unknown.
string name         # Embeddings can be compared only if their models' names are equal.
string calibration  # JSON: the similarity thresholds that were fitted for this model.
