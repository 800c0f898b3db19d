"""One response in each dialect's own words. Faults are described elsewhere, once for all of them."""
