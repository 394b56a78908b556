use batchloom_runtime::{
    prefix_cache::{Key, Token},
    sim::expected_output,
};
use proptest::{collection::vec, prelude::*};

use super::*;

#[test]
fn routing_by_the_index_doubles_the_hits_and_keeps_the_load_even() {
    let (args, trace) = (Args::parse_from(["fleet"]), trace::chats(48, 5));
    let [by_turn, by_index] =
        [Routing::RoundRobin, Routing::ByIndex].map(|it| serve(&args, &trace, it).unwrap());
    assert_eq!(total(&by_index, |it| it.finished), 48 * 5);
    assert!(total(&by_index, |it| it.hit_tokens) >= 2 * total(&by_turn, |it| it.hit_tokens));
    assert!(peak(&by_index, |it| it.submitted).max(peak(&by_index, computed_tokens)) <= 1.5);
}

#[derive(Debug, Clone)]
enum Op {
    Submit { namespace: usize, prompt: Vec<Token>, output: u32 },
    Step,
    Invalidate(usize),
    InvalidateAll,
    Flush,
}

fn namespaces() -> [Namespace; 5] {
    let (plain, name) = (Namespace::default, || Some("a".into()));
    [
        plain(),
        Namespace { salt: name(), ..plain() },
        Namespace { adapter: name(), ..plain() },
        Namespace { salt: name(), adapter: name(), ..plain() },
        Namespace { weights: 1, ..plain() },
    ]
}

fn op() -> impl Strategy<Value = Op> {
    let namespace = || prop_oneof![Just(0), 0..namespaces().len()];
    prop_oneof![
        20 => (namespace(), vec(0..2u32, 1..14), 0..5u32)
            .prop_map(|(namespace, prompt, output)| Op::Submit { namespace, prompt, output }),
        60 => Just(Op::Step),
        2 => namespace().prop_map(Op::Invalidate),
        1 => Just(Op::InvalidateAll),
        1 => Just(Op::Flush),
    ]
}

proptest! {
    /// Every sequence so far is asked for in every namespace, so a page that leaks from one into
    /// another fails too. The pool is small enough to evict.
    #[test]
    fn dynamos_index_gives_the_caches_own_hits_after_every_step(
        page_size in 1..4u32,
        form in prop_oneof![Just(Form::Map), Just(Form::Array)],
        draft_tokens in prop_oneof![Just(0), Just(2)],
        ops in vec(op(), 0..80),
    ) {
        let capacity = Some(36);
        let settings = Settings { page_size, capacity, chunk: 6, draft_tokens, ..Settings::default() };
        let (mut worker, namespaces) = (Worker::start(&settings, form).unwrap(), namespaces());
        let (mut index, mut sequences) = (Index::new(page_size, 1), Vec::new());
        for (id, op) in (0..).zip(ops) {
            let engine = &mut worker.engine;
            match op {
                Op::Submit { namespace, prompt, output } => {
                    let reply = expected_output(&prompt, None).take(output as usize);
                    sequences.push(Vec::from_iter(prompt.iter().copied().chain(reply)));
                    let namespace = namespaces[namespace].clone();
                    let request = Request::new(RequestId(id), prompt, output);
                    engine.submit(Request { namespace, ..request }).unwrap();
                }
                Op::Step => drop(engine.step().unwrap()),
                Op::Invalidate(it) => engine.runtime_mut().invalidate(Some(&namespaces[it])),
                Op::InvalidateAll => engine.runtime_mut().invalidate(None),
                Op::Flush => drop(engine.runtime_mut().flush()),
            }
            if let Some(payload) = worker.payload() {
                index.apply(0, &payload).unwrap();
            }
            for namespace in &namespaces {
                let is_sent = form == Form::Map || *namespace == namespaces[0];
                for tokens in &sequences {
                    // A hit leaves a last token to compute, so the cache is asked for one more.
                    let longer = [tokens.as_slice(), &[0]].concat();
                    let key = Key { namespace, ..Key::new(&longer) };
                    let hit = if is_sent { worker.engine.runtime().kv().probe(key).0 } else { 0 };
                    // With drafts, the last page may have been cached for another next token.
                    let most = hit + page_size * u32::from(is_sent && draft_tokens > 0);
                    let overlap = index.overlaps(tokens, namespace)[0] * page_size;
                    prop_assert!((hit..=most).contains(&overlap), "{overlap} for a hit of {hit}");
                }
            }
        }
    }
}
