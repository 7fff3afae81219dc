package Regent::Service::Sentinel;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Demotes a deposed primary at first contact. While one is away it is probed many times a second, since a
# supervisor usually restarts a crashed server within seconds, and writable.

use List::Util 'min';
use Regent::Act::Fence;
use Regent::Act::Gate;
use Regent::Decide::Topology qw(can_commit is_deposed is_up);
use Regent::Util::Async      qw(background delay failure_of now);
use Regent::Util::Error 'error_text';

use Class::Tiny 'cluster';

# A server that is being rejoined is that operation's business.
sub review ($self, $snapshot, $primary, $rejoining) {
    return if !$self->cluster->policy->{demotes_deposed};
    for my $row (grep { $_ != $primary } $snapshot->{servers}->@*) {
        my $is_replica = $row->{channel} && $row->{channel}{receiver} eq 'running';
        my $is_open =
            !is_up($row) || !$row->{read_only} || !$is_replica && (!$row->{sealed} || !$self->{cleared}{ $row->{id} });
        $is_open &&= $row->{id} ne ($rejoining // '');
        $is_open = 0
            if is_up($row) && $row->{read_only} && ($snapshot->{memory}{deposed}{ $row->{id} } // {})->{spared};

        # Someone may have gone back to it, since its successor is dead. The failover is refused meanwhile.
        $is_open = 0 if !is_up($primary) && can_commit($row) && !$self->is_watching($row->{id});
        if   ($is_open && is_deposed($snapshot, $row->{id})) { $self->_start($row->{id}) }
        else                                                 { delete $self->{watches}{ $row->{id} } }
    }
    return;
}

# The old primary may come back while the other replicas are still being moved.
sub watch_during ($self, $operation) {
    return if !$self->cluster->policy->{demotes_deposed};
    my $record = $operation->record;
    my $wait   = async sub {
        await delay(0.05) until $self->cluster->memory->data->{deposed}{ $record->{primary} } || $record->{outcome};
        return                                                 if !$record->{position};
        $self->cluster->server($record->{primary})->disconnect if !$operation->fence->holds('demoted');
        return $self->_start($record->{primary});
    };
    return background($wait->());
}

sub is_watching ($self, $id) { return $self->{watches}{$id} }

sub stop ($self) { return $self->{watches} = {} }

sub _start ($self, $id) {
    return if $self->{watches}{$id};
    delete $self->{cleared}{$id};
    return background($self->_watch($id, $self->{watches}{$id} = { since => now }));
}

async sub _watch ($self, $id, $watch) {
    my $cluster    = $self->cluster;
    my $is_current = sub {
        ($self->{watches}{$id} // 0) == $watch
            && $cluster->memory->data->{deposed}{$id}
            && !$cluster->memory->is_paused
            && $cluster->lock->is_wanted;
    };
    while ($is_current->()) {
        if ((await $cluster->server($id)->probe(0.5))->{answer} eq 'alive' && $is_current->()) {
            my $error = await failure_of($self->_demote($id));
            $cluster->alert("demote $id" => $error
                    && "the deposed primary $id is back and could not be demoted: " . error_text($error));
            last if !$error;
            await delay(0.5);
        }
        await delay(min 1, 0.02 + (now - $watch->{since}) / 3000);
    }
    delete $self->{watches}{$id} if ($self->{watches}{$id} // 0) == $watch;
    return;
}

async sub _demote ($self, $id) {
    my $cluster = $self->cluster;

    # While this process was suspended, another manager may have made it the primary again.
    my $gate = Regent::Act::Gate->new(cluster => $cluster);
    return if !is_deposed(await($gate->look($cluster->config->get('ping_interval') + 1)), $id);
    my $was_open = await Regent::Act::Fence::demote($cluster, $id);
    my $mark     = $cluster->memory->data->{deposed}{$id};
    $cluster->memory->mark(deposed => $id, { %$mark, found_writable => 1 }) if $was_open && $mark;
    $cluster->log->warning(
        "the deposed primary $id is back" . ($was_open ? ', writable, and was demoted' : ', read-only'));
    await Regent::Act::Fence::clear_host($cluster, $id);
    return $self->{cleared}{$id} = 1;
}

1;
