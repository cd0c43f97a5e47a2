"""VCR from its images: the ResNet, the features that it gives, and the variants that train it."""
