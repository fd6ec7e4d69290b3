"""Where batch work is sent: to this process's own workers, or to a server over HTTP.

`base` has the contract. The batch client and batch files both work through it, and the `cluster`
package implements it for Ray.
"""
