---
features:
  - |
    With ``fill = pack``, a bind that must open an idle card takes the host with the fewest idle
    cards that has enough, so hosts of eight stay whole for requests of eight.
upgrade:
  - |
    The upgrade rebuilds the capacity index. Hints for a misspelt trait then know only the offers
    that the fleet still has.
