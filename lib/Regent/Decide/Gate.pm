package Regent::Decide::Gate;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether a dangerous act may be done. Regent::Act::Gate gathers the facts, and asks here before each.

use Exporter 'import';

use List::Util qw(any first);
use Regent::Decide::Containment 'containment';
use Regent::Decide::Topology
    qw(find_primary interim_primaries is_deposed known loyal_voters other_writers row_of voters);

our @EXPORT_OK = qw(objection is_uncontested);

my %RULE = (
    open           => \&_to_opening,
    kill           => \&_to_killing,
    publish        => \&_to_publishing,
    start_receiver => \&_to_receiving,
    lower          => \&_to_lowering,
    discard        => \&_to_discarding,
    rewind         => \&_to_rewinding,
);

# $facts: id (the server), `ordered` (an operator asked for it), `promoting` (it is part of a failover or a switch,
# which has its own quorum), paused, and what each rule names. Gives the reason against, if there is one.
sub objection ($act, $facts) {
    return q{Regent is paused; 'regent resume' ends that}
        if $facts->{paused} && !$facts->{ordered} && !$facts->{promoting};
    return $RULE{$act}->($facts);
}

# More than half of the servers are with this primary, so no other can have been promoted by the rules.
sub is_uncontested ($snapshot, $id) {
    return !other_writers($snapshot, $id) && 2 * (1 + loyal_voters($snapshot, $id)) > 1 + voters($snapshot, $id);
}

# One writer. `snapshot` was taken just now; `replaced` is the server that the operation itself has closed.
# One that `is_ordinary` was already writable, and replicating, when a switch began.
sub _to_opening ($facts) {
    my ($snapshot, $id) = @$facts{qw(snapshot id)};
    return "$id is a deposed primary" if is_deposed($snapshot, $id);
    my @writers = grep { $_->{id} ne ($facts->{replaced} // '') } other_writers($snapshot, $id);
    my $writer  = (first { !($facts->{is_ordinary} // {})->{ $_->{id} } } @writers) // return;
    return "$writer->{id} is writable, and may have been promoted by hand. If it was not, make it read-only";
}

# Only a primary that is being replaced, and, by the helper, only a `process` that was shown to be that server.
sub _to_killing ($facts) {
    return "$facts->{id} is not being replaced" if !$facts->{promoting} || $facts->{id} ne $facts->{replaced};
    return                                      if $facts->{by_script}  || ($facts->{process} // {})->{proved};
    return "no process is known to be $facts->{id}";
}

sub _to_publishing ($facts) {
    my ($snapshot, $id) = @$facts{qw(snapshot id)};
    my $objection = _to_opening($facts);
    return $objection if $objection || $facts->{promoting} || $facts->{ordered};
    return            if 2 * (1 + loyal_voters($snapshot, $id)) >= 1 + voters($snapshot, $id);
    return "fewer than half of the servers follow $id";
}

# A manager that reaches a majority of the voters may have fenced `source` by stopping their receivers, and one
# more would lift that fence. Holding half of the locks shows that there is no such manager.
sub _to_receiving ($facts) {
    return if $facts->{ordered} || $facts->{promoting} || $facts->{source} eq 'feed';
    my ($snapshot, $source) = @$facts{qw(snapshot source)};
    return "$source is a deposed primary" if is_deposed($snapshot, $source);

    my $semisync = known(row_of($snapshot, $source))->{semisync};
    return if $semisync && !$semisync->{enabled} && !$snapshot->{settings}{self_fence};
    my ($writer) = other_writers($snapshot, $source);
    return
        "$writer->{id} is writable, and may have been promoted in place of $source. If it was not, make it read-only"
        if $writer;
    my @voters = voters($snapshot, $source);
    return if 2 * (grep { $_->{locked} } @voters) >= @voters;
    return "most replicas are out of reach, and another manager may have fenced $source by stopping its replicas";
}

# As for a receiver, but a server that is `stopped` is no other manager's voter either. Of a pair nothing can be known:
# whoever lets it do without its acker has chosen that risk.
sub _to_lowering ($facts) {
    my ($snapshot, $id) = @$facts{qw(snapshot id)};
    return "$id is a deposed primary" if is_deposed($snapshot, $id);
    my ($writer) = (other_writers($snapshot, $id), interim_primaries($snapshot, $id));
    return "$writer->{id} may have been promoted in place of $id. If it was not, run 'regent reopen'" if $writer;
    my @voters = voters($snapshot, $id);
    return if @voters < 2 || 2 * ($facts->{stopped}->@* + grep { $_->{locked} } @voters) >= @voters;
    return
        "most replicas are out of reach, and another manager may have replaced $id. If none has, run 'regent reopen'";
}

# Nothing that survives is lost. A relay log may go if it is `drained`; if its `source_has_all` and is there to be
# asked again; if a `copy` contains the `relay` log, both holdings; or if what it has is `written_off`, on record.
sub _to_discarding ($facts) {
    return if any { $facts->{$_} } qw(drained source_has_all written_off);
    my $found = $facts->{copy} ? containment(@$facts{qw(copy relay primary)}) : { answer => 'unknown' };
    return if $found->{answer} eq 'yes';
    return "its relay log may have the only copy of " . ($found->{missing} // 'some transactions');
}

# Only transactions that are `kept` in a file, only beside a primary, and unasked only if it is `proved` that no
# client was told of them.
sub _to_rewinding ($facts) {
    my ($primary) = find_primary($facts->{snapshot});
    return "$facts->{id} may be the primary"     if !$primary || $primary->{id} eq $facts->{id};
    return 'its transactions have not been kept' if !$facts->{kept};
    return $facts->{ordered} || $facts->{proved} ? undef : 'clients may have been told of its transactions';
}

1;
