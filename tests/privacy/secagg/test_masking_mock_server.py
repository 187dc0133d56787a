"""A mock server that breaks the protocol's rules gets nothing from a site."""

from contextlib import contextmanager

import numpy as np
import pytest
from masking_rig import LAYOUT, MODEL, STEPS, MockServer
from pydantic import ValidationError

from nucfl.privacy.secagg.bonawitz import shamir
from nucfl.privacy.secagg.bonawitz.encoding import Layout, add_words, decode
from nucfl.privacy.secagg.bonawitz.messages import (
    AdvertiseRequest,
    Identity,
    IdentityRoster,
    PublicKeys,
    Slot,
    UnmaskRequest,
)
from nucfl.privacy.secagg.bonawitz.primitives import KeyPair, add_self_mask, new_secret
from nucfl.privacy.secagg.bonawitz.values import RefusedError, sha256


@pytest.fixture
def server(tmp_path):
    return MockServer(tmp_path)


@contextmanager
def refused(reason):
    with pytest.raises(RefusedError) as caught:
        yield
    assert caught.value.reason == reason


def ask_changed(server, step, name, **changes):
    return server.ask(step, name, server.request(step, name).model_copy(update=changes))


def only(mapping, names):
    return {name: mapping[name] for name in names}


def signed_keys(server, identity, sealing, masking):
    signed = server.context.signed_keys(identity.name, sealing, masking)
    return PublicKeys(sealing=sealing, masking=masking, signature=identity.key.sign(signed))


@pytest.mark.parametrize("which", ["sealing", "masking", "both, signed anew"])
def test_a_swapped_key_is_refused(server, which):
    server.play("advertise")
    ours = [KeyPair(server.context, "b", new_secret()).public for _ in range(2)]
    if which in ("sealing", "masking"):
        swapped = server.collector.keys["b"].model_copy(update={which: ours[0]})
    else:
        swapped = signed_keys(server, Identity.generate("b"), *ours)
    with refused("bad-signature"):
        ask_changed(server, "share", "a", keys=server.collector.keys | {"b": swapped})


@pytest.mark.parametrize("name", ["b", "added"])
def test_a_roster_with_a_key_of_the_servers_is_refused(server, name):
    server.roster = IdentityRoster(keys=server.roster.keys | {name: Identity.generate(name).public})
    for claimed in (server.pinned, server.roster.fingerprint):
        server.begin(roster=claimed)
        with refused("other-roster"):
            server.ask("advertise", "a")


def test_a_site_notices_that_the_roster_it_pinned_lacks_its_own_key(server):
    server.identities["a"] = Identity.generate("a")
    with refused("not-on-roster"):
        server.ask("advertise", "a")


def test_a_colluding_peers_copied_or_degenerate_key_is_refused(server):
    server.play("advertise")
    keys, peer = server.collector.keys, server.identities["b"]
    copied = signed_keys(server, peer, keys["b"].sealing, keys["c"].masking)
    with refused("repeated-key"):
        ask_changed(server, "share", "a", keys=keys | {"b": copied})
    degenerate = signed_keys(server, peer, bytes(32), keys["b"].masking)
    with refused("bad-key"):
        ask_changed(server, "share", "a", keys=keys | {"b": degenerate})


@pytest.mark.parametrize(
    "changes",
    [
        {"request": sha256(b"another model")},
        {"layout": Layout(sections=LAYOUT.sections[:1])},
        {"invited": tuple("edcba")},
        {"min_cohort": 5},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_site_that_is_told_of_another_model_or_context_finds_no_peers(server, changes):
    server.play("advertise", "bcde")
    other = server.context.model_copy(update=changes)
    own = server.ask("advertise", "a", AdvertiseRequest(roster=server.roster, context=other))
    for name in "ab":
        with refused("bad-signature"):
            ask_changed(server, "share", name, keys=server.collector.keys | {"a": own})


def test_a_model_that_is_not_the_one_announced_is_refused(server):
    server.play_until("mask")
    with refused("other-request"):
        server.ask("mask", "a", model=sha256(b"another model"))
    assert server.ask("mask", "a", model=MODEL).size == LAYOUT.size


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"invited": ("a", "b")}, "small-cohort"),
        ({"invited": ("a", "b"), "min_cohort": 2}, "small-cohort"),
        ({"invited": ("a", "b", "b")}, "bad-cohort"),
        ({"invited": ("b", "c", "d")}, "bad-cohort"),
        ({"invited": ("a", "b", "stranger")}, "bad-cohort"),
    ],
)
def test_a_small_or_padded_invitation_is_refused(server, changes, reason):
    context = server.context.model_copy(update=changes)
    with refused(reason):
        ask_changed(server, "advertise", "a", context=context)


def test_a_sites_own_smallest_cohort_binds_the_server(server):
    server.site_minimum["a"] = 5
    with refused("small-cohort"):
        server.ask("advertise", "a")
    server.begin(min_cohort=5)
    server.play_until("confirm")
    with refused("small-cohort"):
        ask_changed(server, "confirm", "a", cohort=tuple("abcd"))


def test_a_cohort_that_shrinks_at_any_step_is_refused(server):
    server.play("advertise")
    with refused("small-cohort"):
        ask_changed(server, "share", "a", keys=only(server.collector.keys, "abc"))
    server.play("share")
    with refused("small-cohort"):
        ask_changed(
            server, "mask", "a", by_sender=only(server.request("mask", "a").by_sender, "bc")
        )
    server.play("mask")
    with refused("small-cohort"):
        ask_changed(server, "confirm", "a", cohort=tuple("abc"))
    with refused("bad-cohort"):
        ask_changed(server, "confirm", "a", cohort=tuple("abcc"))
    with refused("bad-cohort"):
        ask_changed(server, "confirm", "a", cohort=tuple("bcde"))
    server.play("confirm")
    with refused("small-cohort"):
        ask_changed(server, "unmask", "a", signatures=only(server.unmasker.signatures, "abc"))


def test_a_site_that_left_cannot_come_back_into_the_cohort(server):
    server.play("advertise")
    server.play("share", "abcd")
    server.play("mask", "abcd")
    with refused("bad-cohort"):
        ask_changed(server, "confirm", "a", cohort=tuple("abcde"))


@pytest.mark.parametrize("forgery", ["for another site", "its own, reflected", "cut short"])
def test_shares_that_were_not_sealed_for_this_site_are_refused(server, forgery):
    server.play_until("mask")
    sealed, honest = server.collector.sealed, server.request("mask", "a").by_sender
    forged = {
        "for another site": sealed["b"].by_recipient["c"],
        "its own, reflected": sealed["a"].by_recipient["b"],
        "cut short": honest["b"][:5],
    }[forgery]
    with refused("bad-share"):
        ask_changed(server, "mask", "a", by_sender=honest | {"b": forged})


def test_an_input_is_not_masked_again_for_other_peers(server):
    server.play_until("confirm")
    fewer = only(server.request("mask", "a").by_sender, "bcd")
    with refused("changed-request"):
        ask_changed(server, "mask", "a", by_sender=fewer)
    with refused("changed-request"):
        ask_changed(server, "share", "a", keys=only(server.collector.keys, "abcd"))


def test_nothing_of_an_old_attempt_is_accepted(server):
    server.play_until("confirm")
    old = {step: server.request(step, "a") for step in STEPS[:4]}
    server.begin(attempt=1)
    server.play("advertise")
    for step, request in old.items():
        with refused("old-attempt"):
            server.ask(step, "a", request)
    with refused("bad-signature"):
        ask_changed(
            server, "share", "a", keys=server.collector.keys | {"b": old["share"].keys["b"]}
        )


@pytest.mark.parametrize("step", STEPS[1:])
def test_a_step_cannot_be_skipped(server, tmp_path, step):
    server.play_until(step)
    request = server.request(step, "a")
    server.folder = tmp_path / "behind"
    server.begin()
    server.play_until(STEPS[STEPS.index(step) - 1])
    with refused("out-of-order"):
        server.ask(step, "a", request)


def test_a_confirmed_slot_gives_no_second_sum_without_one_site(server):
    server.play_until()
    server.begin(attempt=1, invited=tuple("abcd"))
    for name in "abcd":
        with refused("slot-closed"):
            server.ask("advertise", name)


def test_two_versions_of_the_cohort_unmask_nothing(server):
    """Some sites hear that e dropped out and some that it did not, to get both kinds of share."""
    server.play_until("confirm")
    views = dict.fromkeys("ab", tuple("abcd")) | dict.fromkeys("cde", tuple("abcde"))
    signatures = {
        name: ask_changed(server, "confirm", name, cohort=view).signature
        for name, view in views.items()
    }
    for name, view in views.items():
        request = UnmaskRequest(slot=server.context.slot, attempt=0, signatures={})
        with refused("bad-signature"):
            server.ask(
                "unmask", name, request.model_copy(update={"signatures": only(signatures, view)})
            )
        agreeing = only(signatures, [other for other in views if views[other] == view])
        with refused("small-cohort"):
            server.ask("unmask", name, request.model_copy(update={"signatures": agreeing}))


def test_a_site_never_reveals_both_kinds_of_share_for_a_peer(server):
    server.play_until()
    first = server.unmasker.shares["a"]
    assert set(first.seeds) == set("abcde") and not first.masking_keys
    with refused("changed-request"):
        ask_changed(server, "confirm", "a", cohort=tuple("abcd"))
    without_e = only(server.unmasker.signatures, "abcd")
    assert ask_changed(server, "unmask", "a", signatures=without_e) == first


def test_a_late_vector_from_a_site_counted_as_dropped_stays_hidden(server):
    server.play_until("mask")
    seed = server.site("e").store.load(server.context.slot).secrets.seed
    late = server.ask("mask", "e")
    for step in STEPS[2:]:
        server.play(step, "abcd")
    context, revealed = server.context, server.unmasker.shares
    assert not any("e" in shares.seeds for shares in revealed.values())

    of_key = {context.position(name): shares.masking_keys["e"] for name, shares in revealed.items()}
    pair, pairwise = KeyPair(context, "e", shamir.combine(of_key, 32)), np.zeros_like(late)
    for peer in "abcd":
        pair.add_pairwise_mask(pairwise, peer, server.collector.keys[peer].masking)
    for width, piece in LAYOUT.pieces():
        add_words(late[piece], pairwise[piece], width, -1)
    assert np.abs(decode(LAYOUT, late)["bins"]).min() > 1e20
    # The self-mask is all that was left.
    add_self_mask(context, late, "e", seed, -1)
    np.testing.assert_allclose(decode(LAYOUT, late)["bins"], server.inputs["e"]["bins"])


def test_a_runs_name_cannot_lead_out_of_the_state_folder():
    with pytest.raises(ValidationError):
        Slot(run="../elsewhere", round=1, question="update")
