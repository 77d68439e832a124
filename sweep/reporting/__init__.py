"""A sweep's output: progress, the terminal summary, JSON, the HTML report and the web UIs."""
