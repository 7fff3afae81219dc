package Regent::Operation::Part::Traffic;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The proxies' part in an operation: holding clients during a switch, and taking reads off a server.

use parent 'Regent::Operation::Part';

use List::Util 'any';
use Regent::Decide::Switch qw(blocker_text blockers);
use Regent::Util::Async    qw(delay now poll settle_all value_within);
use Regent::Util::Error 'fail';

use constant { TRIAL_SECONDS => 0.5, SETTLE_SECONDS => 1,   READS_SECONDS  => 5 };
use constant { BRIEF_HOLDS   => 10,  BRIEF_SECONDS  => 0.1, BREATH_SECONDS => 0.05 };

sub proxies ($self) { return $self->cluster->routes->proxies }

# Before any client is held, so that a proxy that hangs holds up nobody. HAProxy's limit is learned, and must be stored.
async sub try_proxies ($self) {
    my @proxies = $self->proxies;
    my @answers = await Future->needs_all(map { value_within(TRIAL_SECONDS, _try($_)) } @proxies);
    return $self->{answering} = [@proxies[grep { $answers[$_] } 0 .. $#proxies]];
}

async sub _try ($proxy) {
    await $proxy->when_idle;
    await $proxy->in_time($proxy->look);
    return 1;
}

# Resolves to words for the timeline.
async sub hold ($self) {
    my ($id, $seconds) = ($self->record->{primary}, $self->old->config->{hold_timeout});
    my @proxies = $self->{answering}->@*;
    my @holds   = await $self->gate->hold(@proxies);
    my @drains  = map { $self->_drain_writer($proxies[$_], $holds[$_], $seconds) } 0 .. $#proxies;
    my $longest = $seconds + 1 + BRIEF_HOLDS * (BRIEF_SECONDS + 2 * BREATH_SECONDS);
    my @quiet   = await $self->operation->bounded($longest, Future->needs_all(@drains), 'the proxies did not answer');
    return @proxies . ' of ' . $self->proxies . " proxies hold their clients, and none is left on $id"
        if !any { !$_ } @quiet;
    await $self->_deal_with_lingerers($seconds);
    return "clients that were still connected after $seconds s lose their connection to $id";
}

# A hold of all frontends also stops a client that is on the primary and wants a second connection, for its reads, so it
# would never finish. Such a hold is first tried briefly, with a breath in between, until it catches none like that.
async sub _drain_writer ($self, $proxy, $holding, $seconds) {
    my ($record, $id) = ($self->record, $self->record->{primary});
    my $tries = $proxy->caveat ? BRIEF_HOLDS : 0;
    while ($tries--) {
        return 1 if await $self->_await_quiet($proxy, $holding, $id, 1, BRIEF_SECONDS);
        $proxy->arrange({ held => 0 });
        await delay(BREATH_SECONDS + rand BREATH_SECONDS);
        return 0 if $record->{error} || $record->{outcome} || $self->operation->abort->is_ready;
        $holding = $proxy->arrange({ held => 1 });
    }
    return await $self->_await_quiet($proxy, $holding, $id, 1, $seconds);
}

# Resolves to true if no client is left on that server, or the proxy has failed.
sub _await_quiet ($self, $proxy, $arranging, $id, $is_writer, $seconds) {
    my $deadline = now + $seconds;
    my $is_quiet = async sub { !$proxy->is_answering || !await $proxy->sessions_on($id, $is_writer) };
    return value_within($seconds, $arranging->then(sub (@) { poll($deadline - now, $is_quiet) }));
}

# A proxy cannot tell a connection that is idle, or goes from one transaction to the next, from one that is stuck.
async sub _deal_with_lingerers ($self, $seconds) {
    my $activity = await $self->operation->bounded(2, $self->old->activity, $self->old->id . ' did not answer');
    my @stuck    = grep { $_->{id} } blockers($activity, $seconds, readers_too => 1) or return;
    my $names    = join '; also, ', map { blocker_text($_) } @stuck;
    fail(timeout => "clients were held for $seconds s, and this did not end: $names. Wait, or use --kill-blockers")
        if !$self->record->{kill_blockers};
    $self->log->warning("ending $names");
    return await $self->old->kill_threads(CONNECTION => map { $_->{id} } @stuck);
}

# Whatever has become of the operation.
sub release ($self) {
    $_->arrange({ held => 0 }) for $self->proxies;
    return;
}

# Once the replicas have been moved. A monitor sees to a proxy that has failed, and to readers that are late.
async sub finish ($self) {
    my $record  = $self->record;
    my @proxies = $self->proxies or return;
    my %readers = (map({ $_ => 0 } keys(($record->{left} // {})->%*)), $self->_returning_reader);

    # The writer is named again, since the manager that published it may have died before a proxy was told.
    my $wanted = sub () { $record->{outcome} ? undef : { held => 0, readers => \%readers } };
    my @steers = map { $self->gate->steer($_, $record->{winner}, $wanted) }
        grep { $_->is_answering && $record->{opened} } @proxies;
    await value_within(SETTLE_SECONDS, settle_all(@steers));
    my @failed = grep { $_->is_busy || $_->problem } @proxies;
    $self->note(
        ($_->problem // { text => $_->name . ' does not answer' })->{text} . '; a monitor puts it right when it can')
        for @failed;
    return @proxies - @failed . ' of ' . @proxies . " proxies send writes to $record->{winner}";
}

sub _returning_reader ($self) {
    my $old = $self->record->{primary};
    return (any { $_ eq $old } ($self->record->{attached} // [])->@*) ? ($old => 1) : ();
}

# Resolves to words for the timeline, if there are proxies.
async sub take_reads_off ($self, $id) {
    my @proxies = $self->proxies or return;
    my @drains =
        map { $self->_await_quiet($_, $_->arrange({ readers => { $id => 0 } }), $id, 0, READS_SECONDS) } @proxies;
    my @quiet =
        await $self->operation->bounded(READS_SECONDS + 1, Future->needs_all(@drains), 'the proxies did not answer');
    return (any { !$_ } @quiet)
        ? "$id gets no new reads, but some clients are still connected"
        : "no reader is left on $id";
}

sub give_reads_to ($self, $id) {
    $_->arrange({ readers => { $id => 1 } }) for $self->proxies;
    return;
}

1;
