from pallas_kernels.experts import route, route_unsupported_reason
from pallas_kernels.hopper import Backend


def route_for(backend, logits, *operands, router, used):
    """Routes for experts that run on `backend`, which also makes them if it can."""
    routing_backend = Backend.XLA if route_unsupported_reason(router, *logits.shape) else backend
    return route(logits, *operands, router=router, used=used, backend=routing_backend, matmul_backend=backend)
