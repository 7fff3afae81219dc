package Regent::Operation::Part::FormerPrimary;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Makes a replica of a former primary, or of any server that has been rewound, for a rejoin.

use parent 'Regent::Operation::Part';

use List::Util 'first';
use Regent::Decide::Containment 'has_gtids';
use Regent::Decide::Return qw(has_recorded_place may_keep_channel);
use Regent::Decide::Topology 'followers';
use Regent::Observe::Account qw(replication_password working_password);
use Regent::Operation::Part::Replica;
use Regent::Position 'gtids';
use Regent::Util::Async 'poll';
use Regent::Util::Error 'fail';

use Class::Tiny 'channel_name';

sub row      ($self) { return $self->operation->row }
sub returned ($self) { return $self->operation->returned }

async sub attach ($self) {
    my ($record, $server, $promotion, $row) = ($self->record, $self->returned, $self->operation->promotion, $self->row);
    my $model = $self->_model;
    fail(refused => 'no replica shows how this cluster replicates; attach the server with CHANGE MASTER') if !$model;

    my $replica = Regent::Operation::Part::Replica->new(
        gate  => $self->gate,
        id    => $row->{id},
        saved => Regent::Operation::Part::Replica::modelled_on($model)
    );
    $self->{channel_name} = $model->{name};
    my $password = await replication_password($self->cluster, $self->operation->snapshot, $record->{primary});

    my $fetch_own   = $self->operation->judgement->{fetch_own};
    my $by_position = !$model->{by_gtid} && !$fetch_own && has_recorded_place($record, $promotion);
    await $server->demote(seal => 1) if $row->{semisync}{enabled};
    await $server->let_applier_write;

    my %channel = (by_gtid => $model->{by_gtid}, resumes_rewind => $self->operation->step_left);
    return await $replica->start($record->{primary}) if !$fetch_own && may_keep_channel($record, $row, %channel);

    $record->{borrowed} = { server_id => $row->{server_id}, channel => $model->{name} } if $fetch_own;
    await $self->operation->save;
    $self->{is_borrowing} = $fetch_own;

    # A winner that was lost before it dropped its channel may still point at the feed.
    my $old_channel = $row->{channel} // first { $_->{on_feed} } $row->{other_channels}->@*;
    await $server->stop_replication($old_channel) if $old_channel;
    $by_position &&= await $self->_is_where_it_stopped;
    await $server->set_semisync({ enabled => 0 });
    await $server->become_acker
        if $self->operation->primary->{semisync}{enabled} || $self->cluster->memory->data->{owed};
    await $self->gate->adopt_own_gtids($server->id);
    await $server->set_number(server_id => 2**32 - 1 - $row->{server_id}) if $fetch_own;
    await $replica->attach(
        $record->{primary}, { source_has_all => 1 },
        password       => $password,
        other_password => sub { working_password($self->cluster, $self->operation->snapshot) },
        by_gtid        => $by_position ? '' : $model->{by_gtid} || 'auto',
        position       => $promotion && $promotion->{position}
    );
    await $self->_fetch_own($replica, $fetch_own) if $fetch_own;
    return;
}

# The channel after which this server's is made.
sub _model ($self) {
    my ($operation, $row) = ($self->operation, $self->row);
    my $promotion = $operation->promotion;
    return $promotion && $promotion->{channels}{ $row->{id} } || $row->{channel}
        if $self->record->{role} eq 'diverged replica';
    return $promotion->{channels}{ $promotion->{winner} } if $promotion;
    my @channels = map { $_->{channel} } followers($operation->snapshot, $self->record->{primary});
    return first { defined } @channels, ($operation->mark // {})->{channel};
}

# The recorded position holds only for a server that has not replicated since, as it does in a ring.
async sub _is_where_it_stopped ($self) {
    my $operation = $self->operation;
    return 1 if $operation->rewind->state;
    return 1 if !(await $self->returned->transactions_after($operation->promotion->{end}, replicated => 1))->@*;
    return 0 if has_gtids($self->row);
    return $operation->extras->refuse(
        { refusal => 'it has replicated since, so without GTIDs its place is not known' });
}

# A server skips events that carry its own id, so it has another until it has got its lost transactions back.
async sub _fetch_own ($self, $replica, $wanted) {
    my ($server, $row) = ($self->returned, $self->row);
    my $has_them = async sub {
        $self->operation->check_cancelled;
        my $channel = await $replica->channel;
        my $error   = $channel->{applier_error} // $channel->{receiver_error};
        my $kind    = $channel->{receiver} eq 'connecting' && !$channel->{applier_error} ? 'connection' : 'replication';
        fail($kind => "fetching $wanted failed with error $error->{code}: $error->{text}") if $error;
        return gtids($row, (await $server->progress)->{gtids})->contains(gtids($row, $wanted));
    };
    await poll($server->config->{catch_up_timeout}, $has_them)
        or fail(timeout => "$row->{id} did not fetch $wanted in time");
    await $server->stop_replication($replica->saved);
    await $server->set_number(server_id => $row->{server_id});
    delete $self->record->{borrowed};
    return await $replica->start($self->record->{primary});
}

# With replication stopped, since the server would now skip its own transactions.
async sub give_back_id ($self) {
    my ($server, $borrowed) = ($self->returned, $self->record->{borrowed} // return);
    await $self->cluster->lock->log_in($server);
    return if (await $server->read_settings)->{server_id} == $borrowed->{server_id} && !$self->{is_borrowing};
    my $channel = first { $_->{name} eq $borrowed->{channel} } (await $server->channels)->@*;
    await $self->gate->forget_source($server->id, $channel, { source_has_all => 1 }) if $channel;
    return await $server->set_number(server_id => $borrowed->{server_id});
}

1;
