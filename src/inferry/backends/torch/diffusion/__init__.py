"""Text-to-image on diffusers, with parts whose weights come and go."""
