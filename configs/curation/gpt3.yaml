# Brown et al. 2020, appendices A and C. The thresholds are the defaults.
classifier: {}
exact_duplicates: {}
near_duplicates: {}
decontamination: {}
