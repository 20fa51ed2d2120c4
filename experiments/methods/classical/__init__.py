"""The rivals that classify fixed features: SVM-A, SVM-A-P, MKL and DCCA."""
