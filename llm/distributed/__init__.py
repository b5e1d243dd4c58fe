"""Several devices and hosts: the mesh, sharding, the rendezvous and the watchdog."""
