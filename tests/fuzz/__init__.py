"""Requests that schemathesis generates, sent through the built-in server.

Each case is sent up to three times, as it is or with the names of real records in it, so that
requests get past 404 and bind. Keystone, Nova, Placement and Glance take no part.

After each request, bindings, ARQs and VANs must name each other, a profile's ARQs must be there all
or none, and unfinished work must be due. A read or a refusal must change no row, except for
`bind_failed`, a read that waited, and deleting ARQs of which some are unknown. After each round,
everything can be released, and no mdev is left.

These operations refused every one of 10,002 requests, so only their refusals are covered: the three
that program a region on request, adopting, erasing a device, choosing among clones, `PUT
/v2/supply/{name}` and `DELETE /v2/device_profiles`.
"""
