"""Finding the nodule with CEUS-Net, inside each fold and for new cines."""
