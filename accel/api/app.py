"""Assembles the WSGI application from the controllers and the middleware."""

from wsgiref.types import WSGIApplication

from oslo_config import cfg
from oslo_middleware import http_proxy_to_wsgi, request_id

from accel.api import auth, policy
from accel.api.context import Backend
from accel.api.controllers import (
    adoptions,
    arqs,
    audit,
    bindings,
    bitstreams,
    candidates,
    fleet,
    history,
    metrics,
    moves,
    root,
    scores,
    supply,
    ui,
    vans,
)
from accel.api.controllers.inventory import (
    apply,
    attributes,
    deployables,
    devices,
    hosts,
    labels,
    profiles,
)
from accel.api.controllers.sharing import leases, queue, quotas, tokens, usage
from accel.api.http.routing import Application, Route, list_routes
from accel.api.long_poll import BindPoller, WaitSlots
from accel.conf import loading
from accel.ledger.allocation.arqs import find_unresolved
from accel.ledger.transaction import Ledger
from accel.model.sharing.holding_back import QueueOptions
from accel.openstack.cloud import Cloud

CONTROLLERS = (
    arqs.ArqsController(),
    bindings.BindingsController(),
    candidates.CandidatesController(),
    scores.ScoresController(),
    moves.MovesController(),
    profiles.ProfilesController(),
    vans.VansController(),
    history.HistoryController(),
    adoptions.AdoptionsController(),
    devices.DevicesController(),
    labels.LabelsController(),
    deployables.DeployablesController(),
    attributes.AttributesController(),
    apply.ApplyController(),
    hosts.HostsController(),
    fleet.FleetController(),
    supply.SupplyController(),
    bitstreams.BitstreamsController(),
    audit.AuditController(),
    tokens.TokensController(),
    quotas.QuotasController(),
    usage.UsageController(),
    leases.LeasesController(),
    queue.QueueController(),
    metrics.MetricsController(),
    ui.UiController(),
    root.RootController(lambda: ROUTES),
)
ROUTES: list[Route] = [spec for spec, _ in list_routes(CONTROLLERS)]


def make_app(conf: cfg.ConfigOpts, ledger: Ledger, cloud: Cloud) -> WSGIApplication:
    """Build the API's WSGI application, with authentication and request ids."""
    backend = Backend(
        ledger=ledger,
        cloud=cloud,
        strategy=auth.load_strategy(conf, ledger),
        rules=policy.Authorizer(conf),
        public_endpoint=conf.api.public_endpoint,
        bind_timeout=conf.bind_timeout,
        spread=conf.api.fill == "spread",
        queue=QueueOptions(**conf.queue),
        wait_slots=WaitSlots(conf.api.threads),
        bind_poller=BindPoller(lambda uuids: ledger.read(find_unresolved, uuids)),
    )
    app: WSGIApplication = Application(backend, CONTROLLERS)
    if isinstance(backend.strategy, auth.KeystoneAuth):
        app = backend.strategy.protect(app, [spec.path for spec in ROUTES if spec.rule is None])
    app = auth.accept_bearer_token(("/metrics", "/metrics/vans"), app)
    proxied = http_proxy_to_wsgi.HTTPProxyToWSGI(app, conf)
    loading.check_values(conf)
    # Even when it is off, it inspects a signature for every request.
    if conf.oslo_middleware.enable_proxy_headers_parsing:
        app = proxied
    return request_id.RequestId(app, conf)
