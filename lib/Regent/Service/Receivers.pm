package Regent::Service::Receivers;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Starts again the receivers that a manager stopped and then could not start, and stops one that must not run.
# Frees an applier that was left waiting for acknowledgements.

use Regent::Act::Gate;
use Regent::Decide::Topology qw(followers is_deposed is_receiving source_of);
use Regent::Decide::SemiSync qw(never_falls_back waits_for_own_acks);
use Regent::Operation::Part::Replica;
use Regent::Util::Async 'failure_of';
use Regent::Util::Error 'error_text';

use Class::Tiny qw(cluster manager), { gate => sub ($self) { Regent::Act::Gate->new(cluster => $self->cluster) } };

async sub put_right ($self, $snapshot, $primary) {
    my $cluster = $self->cluster;
    await $self->_stop_leftover($snapshot, $primary);
    for my $row (grep { $_->{locked} && $_ != $primary && !$_->{drained} } $snapshot->{servers}->@*) {
        last                                        if $self->manager->operation;
        await $self->_free_applier($snapshot, $row) if _hangs_on_acks($row);
        my $work  = $self->_resume($row, $primary) // next;
        my $error = await failure_of($work);
        $cluster->alert("receiver $row->{id}" => $error && "$row->{id} is left stopped: " . error_text($error));
        next if $error;
        $cluster->memory->mark($_ => $row->{id}, undef) for qw(witnessing unsettled);
    }
    return;
}

sub _hangs_on_acks ($row) {
    return is_receiving($row) && waits_for_own_acks($row) && never_falls_back($row->{semisync});
}

# On a primary this would acknowledge the commits that wait, so the server is read once more just before.
async sub _free_applier ($self, $snapshot, $row) {
    my $server = $self->cluster->server($row->{id});
    return
           if followers($snapshot, $row->{id})
        || is_deposed($snapshot, $row->{id})
        || await $server->is_writable->else_done(1);
    my $error = await failure_of($server->set_semisync({ enabled => 0 }));
    return $error
        || $self->cluster->log->warning("$row->{id} waited for semi-sync ackers of its own; that is turned off there");
}

sub _resume ($self, $row, $primary) {
    my ($memory, $channel) = ($self->cluster->memory->data, $row->{channel});
    my $is_stray = $channel && $channel->{on_feed};
    my $saved    = $memory->{unsettled}{ $row->{id} } // ($is_stray ? ($row->{remembered} // {})->{channel} : undef);

    if ($channel && $saved && $saved->{source} eq $primary->{id}) {
        return $self->_put_back($row, $saved) if source_of($row) eq $primary->{id};

        # It was pointed at a winner that was never opened. A rejoin finds its place on the primary.
        $self->cluster->memory->mark(behind => $row->{id}, { misled => 1 });
    }
    return if !$memory->{witnessing}{ $row->{id} } && !$memory->{unsettled}{ $row->{id} };

    # It was stopped to test the primary, by a manager that died before it had started it again.
    my $is_halted = source_of($row) eq $primary->{id} && $channel->{receiver} eq 'stopped';
    return Future->done if !$is_halted;
    return $self->gate->start_receiver($row->{id}, $channel, $primary->{id}, afresh => { source_has_all => 1 });
}

# It was frozen, parked or on the feed, and out of reach when that operation was undone.
async sub _put_back ($self, $row, $saved) {
    my $replica = Regent::Operation::Part::Replica->new(gate => $self->gate, id => $row->{id}, saved => $saved);

    await $self->gate->clear_to_receive($row->{id}, $saved->{source}) if $saved->{receiver} ne 'stopped';

    # As a winner it may have been made to wait for ackers, and its applier would wait for ever.
    await $replica->server->set_semisync({ enabled => 0 }) if $row->{semisync}{enabled} && !$saved->{was_source};
    await $replica->put_back(source_alive => 1);
    return $self->cluster->log->info("$row->{id} follows $saved->{source} again");
}

# Through its old channel, the primary would take in whatever its deposed source has, and acknowledge its commits.
async sub _stop_leftover ($self, $snapshot, $primary) {
    my ($channel, $source) = ($primary->{channel} // return, source_of($primary));
    return if $channel->{receiver} eq 'stopped' || $self->manager->operation || !is_deposed($snapshot, $source);
    await $self->cluster->server($primary->{id})->stop_receiver($channel, source_hangs => 1);
    return $self->cluster->log->warning("$primary->{id} was receiving from the deposed $source, and has been stopped");
}

1;
