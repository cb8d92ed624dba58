"""OLM, and the long-tail losses and samplers that compose with it. The only dependency is torch."""
