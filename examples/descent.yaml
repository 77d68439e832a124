custom:
  descent:
    function: descent.py:fit
    minimize: loss
    trials: 20
    rate: {log: [1e-3, 0.3]}
    momentum: {uniform: [0, 0.95]}
