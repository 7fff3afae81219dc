package Regent::Operation::Reopen;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Opens the primary again after it restarted read-only, or after a guard or an operation left it closed.
# Each step can be repeated from what the cluster's memory holds, so it needs no journal until it is done.

use parent 'Regent::Operation';

use List::Util 'min';
use Regent::Act::Fence;
use Regent::Decide::Diagnosis 'diagnose_restart';
use Regent::Decide::Return 'why_not_reopen';
use Regent::Decide::Topology qw(find_primary followers is_up row_of);
use Regent::Observe::Restart 'examine_primary';
use Regent::Operation::Publish;
use Regent::Util::Async qw(failure_of settle_all);
use Regent::Util::Error qw(error_text fail);

sub kind  ($self) { return 'reopen' }
sub steps ($self) { return qw(lock open) }

async sub step_lock ($self) {
    my $id        = $self->record->{primary};
    my $snapshot  = $self->{snapshot} = await $self->cluster->snapshot;
    my ($primary) = find_primary($snapshot);
    fail(refused => "$id is no longer a reachable primary") if !$primary || $primary->{id} ne $id || !is_up($primary);

    my $restart   = await examine_primary($self->cluster, $snapshot, $primary);
    my $diagnosis = diagnose_restart($snapshot, $primary, $restart);
    my $why       = $diagnosis->{fail_over} ? $diagnosis->{reason} : why_not_reopen($snapshot, $primary);
    fail(refused => "$id stays read-only: $why") if $why;

    # Commits that wait for an acker may be what keeps the binlog from being read, so this comes first.
    my @waiting = grep { $_->{channel}{receiver} eq 'connecting' && $_->{channel}{applier} eq 'running' }
        followers($snapshot, $id);
    await settle_all(map { $self->_reconnect($_) } @waiting);
    fail(refused => "$id stays read-only until it shows its binlog; its commits may be waiting for an acker")
        if !$restart->{sizes};
    await $self->take_locks($snapshot, $id);
    await Regent::Act::Fence::close_strays($self->cluster, $snapshot, $id);
    return "no replica has more than $id";
}

async sub step_open ($self) {
    my ($id, $memory) = ($self->record->{primary}, $self->memory);
    my ($server, $row) = ($self->server($id), row_of($self->{snapshot}, $id));
    my $before   = $row->{remembered}      // {};
    my $closed   = $memory->data->{closed} // { semisync => $before->{semisync} };
    my $semisync = $self->_attainable($closed->{semisync});
    $memory->set(closed => $closed);
    await $memory->save;

    # A winner's channel is taken away only after it is opened. If it crashed in between, it is back in a ring.
    await $self->gate->forget_source($id, $row->{channel}, { source_has_all => 1 })
        if $row->{channel} && !$before->{channel};
    await $server->let_applier_write;
    await $server->set_semisync($semisync) if $semisync && $semisync->{enabled} && $row->{semisync}{available};
    await $self->gate->open_server($id);
    await $server->set_scheduler(1) if $before->{event_scheduler};
    await $self->_publish($server->config);
    $memory->set(closed => undef);
    $self->enter('open');
    await $self->save;
    return "$id takes writes again";
}

# A count that had been lowered for lack of ackers stays so, until a monitor finds enough of them.
sub _attainable ($self, $semisync) {
    return $semisync if !$semisync || !$self->memory->data->{owed};
    my $ackers = grep { $_->{semisync}{acknowledges} } followers($self->{snapshot}, $self->record->{primary});
    return $ackers ? { %$semisync, acks => min $ackers, $semisync->{acks} } : undef;
}

sub undo ($self, $error) { return Future->done('failed') }

# It takes writes by now, so a route that fails is tried again by itself.
async sub _publish ($self, $config) {
    my $memory = $self->memory;
    my $from   = ($memory->data->{unpublished} // {})->{from} // $config->{id};
    $memory->set(unpublished => { from => $from });
    my $error = await failure_of(
        $self->gate->publish(Regent::Operation::Publish::change($self->cluster, $from, $config->{id})));
    return $error ? $self->note('clients may not find it: ' . error_text($error)) : $memory->set(unpublished => undef);
}

# A replica waits a minute, by default, before it tries again.
async sub _reconnect ($self, $row) {
    my ($id, $channel) = @$row{qw(id channel)};
    await $self->gate->clear_to_receive($id, $channel->{source});
    $self->memory->mark(witnessing => $id, 1);
    await $self->memory->save;
    await $self->server($id)->stop_receiver($channel);
    await $self->gate->start_receiver($id, $channel, $channel->{source});
    return $self->memory->mark(witnessing => $id, undef);
}

1;
