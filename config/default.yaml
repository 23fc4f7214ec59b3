# The best that we have measured. It equals the parameters' own defaults; copy it to start a preset of your own.
/**/proposer:
  ros__parameters:
    method: learned
