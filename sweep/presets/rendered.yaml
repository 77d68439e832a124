# Fits the illuminant prior for photos that a camera has already white-balanced. It requires
# --scenes with measured lights, and renders its training photos from them: see docs/illuminant.md.
illuminant:
  kind: rendered
  trials: 12
