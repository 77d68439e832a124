"""Training samples that are composed on the device from the views of `ipd.paradigms.views`."""
