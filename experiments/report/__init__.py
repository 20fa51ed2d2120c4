"""Tables, figures and the self-contained pages made of them."""
