_target_: mapping.Mapping
worker: null
