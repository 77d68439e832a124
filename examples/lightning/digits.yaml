# Tune and register a Lightning model: sweep run examples/lightning/digits.yaml
# Then serve it: mlflow models serve -m models:/digits@champion --env-manager local
custom:
  digits:
    function: digits.py:fit
    minimize: val_loss
    register: digits
    trials: 12
    settings:
      lr: {log: [1e-4, 3e-2]}
      dropout: {uniform: [0, 0.5]}
      width: {choice: [32, 128]}
      epochs: 12
