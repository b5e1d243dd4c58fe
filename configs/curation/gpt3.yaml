# Brown et al. 2020, appendices A and C. The thresholds are the defaults in settings.py.
classifier: {}
exact_duplicates: {}
near_duplicates: {}
decontamination: {}
