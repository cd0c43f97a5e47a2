"""TAB-VCR: visual commonsense reasoning."""
