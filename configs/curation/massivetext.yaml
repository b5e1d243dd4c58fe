# Rae et al. 2021, appendix A.1.1. The thresholds are the defaults.
# The paper's filter for explicit content, Google's SafeSearch, has no stage here.
language: {}
quality: {}
repetition: {}
test_overlap: {}
exact_duplicates: {}
near_duplicates: {}
