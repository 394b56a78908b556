use batchloom_kv_events::{Endpoint, EndpointError};

#[test]
fn an_endpoint_is_on_loopback_unless_it_names_a_host() {
    for (text, expected) in [
        ("5557", "tcp://127.0.0.1:5557"),
        (":5557", "tcp://127.0.0.1:5557"),
        ("tcp://:5557", "tcp://127.0.0.1:5557"),
        ("localhost:*", "tcp://127.0.0.1:0"),
        ("tcp://[::1]:80", "tcp://[::1]:80"),
        ("tcp://*:5557", "tcp://0.0.0.0:5557"),
        ("ipc://run/events", "ipc://run/events"),
    ] {
        assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), expected);
    }
}

#[test]
fn a_bad_endpoint_is_refused_with_its_cause() {
    for (text, expected) in [
        ("", EndpointError::Form),
        ("ipc://", EndpointError::Form),
        ("http://127.0.0.1:80", EndpointError::Form),
        ("tcp://127.0.0.1:65536", EndpointError::Port("65536".into())),
        ("tcp://127.0.0.1", EndpointError::Port("127.0.0.1".into())),
        ("tcp://router:80", EndpointError::Host("router".into())),
    ] {
        assert_eq!(text.parse::<Endpoint>(), Err(expected));
    }
}
