# The method of Horbert, García, Frintrop and Leibe (ICRA 2015).
# With the method `transfer` it proposes as Chavali and Batra do.
/**/proposer:
  ros__parameters:
    method: saliency
    count: 200
    neighbours: 20
    warped: 20
    flow: sift
    selection: suppress
    guided: false
/**/tracker:
  ros__parameters:
    key_interval: 0.0
    max_tracks: 600
    birth_score: 0.0
    area_penalty: 0.0
    birth_margin: 4.0
    birth_steps: 10
    match_overlap: 0.7
    correction: 0.0
    stiffness: 2.0
    segmentation_steps: 1
    shape_weight: 0.0
    depth_weight: 0.0
    colour_rate: 0.02
    min_confidence: 0.55
    min_convexity: 0.5
    min_backward_overlap: 0.6
    max_speed: 1.5
    max_area: 0.4
/**/scorer:
  ros__parameters:
    model: paper
    patience: 0.15
/**/consolidator:
  ros__parameters:
    ranking: svm
    view: svm
    max_gap: 1.0
    copy_overlap: 1.0
    places: 0
    screens: false
    pool_tracks: false
    list_score: 0.05
    query_score: 0.7
    better_view: 2.5
