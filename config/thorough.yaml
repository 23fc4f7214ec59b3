# Finds more, for several times the default's computing: DINOv2 sees every new and sharp view, in more detail.
/**/proposer:
  ros__parameters:
    token_side: 20
    context_interval: 0.0
