"""What a contrast cine says of blood flow: curves, maps, texture and the watershed. Arrays in, arrays out."""
