//! The REST API. One table of routes yields both the router and the OpenAPI document.

mod approvals;
mod events;
mod files;
mod openapi;
mod route;
mod sandboxes;
mod table;

use axum::Router;

pub use self::openapi::document as openapi;

pub(super) fn routes() -> Router {
    table::table().into_iter().fold(Router::new(), |routes, route| route.add_to(routes))
}
