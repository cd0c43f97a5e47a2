"""An image's regions, and readers of the feature files that other projects write."""
