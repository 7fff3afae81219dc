package Regent::Act::Witness;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Without SSH, a replica's own attempt to reconnect tells whether the primary answers there.

use Regent::Act::Gate;
use Regent::Util::Async qw(failure_of now poll);

# `manual`: an operator has asked for the failover.
use Class::Tiny qw(cluster manual);

# Resolves to { answer }, as a probe does. The replica's applier must run, or MariaDB would
# discard the relay log. A receiver that was seen to reconnect is left alone for a while.
async sub test ($self, $row, $seconds) {
    my ($server, $channel) = ($self->cluster->server($row->{id}), $row->{channel});
    my $gate = Regent::Act::Gate->new(
        cluster => $self->cluster,
        record  => { manual => $self->manual },
        skip    => $channel->{source}
    );
    return { answer => 'untested' }
        if $channel->{receiver} eq 'stopped' || $channel->{applier} eq 'stopped' || !$server->is_locked;
    return { answer => 'alive' }
        if $channel->{receiver} eq 'running' && now < ($self->{reconnected}{ $row->{id} } // 0) + 5;

    return { answer => 'untested' } if await failure_of($gate->clear_to_receive($row->{id}, $channel->{source}));

    # An attempt that has yet to end is as good as a new one, and MySQL takes seconds to give it up.
    my $is_trying =
        $self->{restarted}{ $row->{id} } && $channel->{receiver} eq 'connecting' && !$channel->{receiver_error};
    await $self->_restart_receiver($gate, $row) if !$is_trying;
    my $outcome = async sub {
        my $now = await $server->channel($channel->{name});
        return 'alive' if $now->{receiver} eq 'running';
        my $code = ($now->{receiver_error} // return)->{code};
        return $code == 2005 ? 'untested' : $code >= 2000 && $code < 3000 ? 'silent' : 'alive';
    };
    my $answer = (await poll($seconds, $outcome)) // 'silent';
    $self->{reconnected}{ $row->{id} } = now if $answer eq 'alive';
    return { answer => $answer };
}

async sub _restart_receiver ($self, $gate, $row) {
    my ($id, $channel, $memory) = (@$row{qw(id channel)}, $self->cluster->memory);
    $memory->mark(witnessing => $id, 1);
    await $memory->save;
    await $self->cluster->server($id)->stop_receiver($channel, source_hangs => 1);
    await $gate->start_receiver($id, $channel, $channel->{source});
    $memory->mark(witnessing => $id, undef);
    return $self->{restarted}{$id} = 1;
}

1;
