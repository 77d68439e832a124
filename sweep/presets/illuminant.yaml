# Fits only the illuminant prior. Without --scenes, the scenes and the observer are simulated.
# The default search space depends on the scenes' labels: see docs/illuminant.md.
illuminant:
  trials: 12
