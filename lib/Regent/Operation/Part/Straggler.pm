package Regent::Operation::Part::Straggler;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Attaches a replica that was left behind, stopped or orphaned, for a rejoin.

use parent 'Regent::Operation::Part';

use List::Util 'first';
use Regent::Decide::Containment qw(containment has_gtids);
use Regent::Decide::Relapse 'has_torn_relay_log';
use Regent::Decide::Return            qw(can_move_up is_stopped_by_seal);
use Regent::Decide::Topology          qw(is_deposed known row_of source_of);
use Regent::Operation::Part::Follower qw(follow move_up);
use Regent::Operation::Part::Replica;
use Regent::Operation::Part::Rescue;
use Regent::Position 'gtids';
use Regent::Util::Async qw(failure_of settle_all);
use Regent::Util::Error qw(error_code error_kind error_text fail);

use constant NO_RELAY_LOG => 1872;

# The replica under which it stays, if it is of a second tier.
use Class::Tiny 'stays_under';
use Regent::Operation::Part::Reconnection 'return_to_gtids';

sub row      ($self) { return $self->operation->row }
sub returned ($self) { return $self->operation->returned }

async sub attach ($self) {
    my ($record, $row, $promotion) = ($self->record, $self->row, $self->operation->promotion);
    my $own     = $row->{channel}{on_feed} && ($row->{remembered} // {})->{channel} || $row->{channel};
    my $saved   = $promotion               && $promotion->{channels}{ $row->{id} } // $own;
    my $replica = Regent::Operation::Part::Replica->new(gate => $self->gate, id => $row->{id}, saved => $saved);
    await $self->returned->let_applier_write if is_stopped_by_seal($row);
    return await $self->_start($replica)     if source_of($row) eq $record->{primary};
    my $source     = row_of($self->operation->snapshot, source_of($row));
    my $is_chained = $source->{channel} && !$row->{channel}{on_feed} && $row->{channel}{receiver} ne 'stopped';
    my $must_move  = $promotion || $record->{manual} || $record->{orphan} || ($self->operation->mark // {})->{misled};
    return $self->{stays_under} = $source->{id} if $is_chained && !$must_move;
    return await $self->_move_up($replica, $source)
        if can_move_up($row, $source, $self->operation->primary, $promotion);

    $promotion = await $self->_promotion_by_gtid($saved) if !$promotion || $promotion->{winner} ne $record->{primary};

    # Once it is stopped, nothing else shows that it has to be moved.
    if ($record->{orphan}) {
        $self->cluster->memory->mark(behind => $row->{id}, {});
        await $self->cluster->memory->save;
    }

    # The old primary's host may be back, with the binlog that this replica needs.
    $promotion->{host}{binlog} =
        $promotion->{primary} && !await failure_of($self->cluster->node($promotion->{primary})->start)
        if !$saved->{by_gtid};
    my $rescue = Regent::Operation::Part::Rescue->new(cluster => $self->cluster, record => $promotion);
    $rescue->forget_lost_files;
    my $error = await failure_of(follow(
        $replica, $rescue,
        ordered  => $record->{manual},
        verify   => sub ($stopped) { die $_ for $self->_divergence($stopped) },
        check    => $self->operation->checker,
        patience => $self->returned->config->{catch_up_timeout}
    ));
    await $self->cluster->store->put("history-$promotion->{id}", $promotion) if $error && $promotion->{id};
    return $error && $self->_give_up($error);
}

# Stands in for the record of a promotion, where none leads to the present primary.
async sub _promotion_by_gtid ($self, $saved) {
    my ($row, $primary) = ($self->row, $self->operation->primary);
    if (!$saved->{by_gtid} || !$primary->{log_updates} && !$self->record->{orphan}) {
        my $next = "'regent rejoin $row->{id} --reseed' rebuilds it";
        $self->operation->refuse_for_good($next);
        fail(refused =>
                "$row->{id} follows ${\ source_of($row)}, and without GTIDs no position on $primary->{id} is known for it."
                . " $next");
    }
    my $gtids = $self->{primary_gtids} = await $self->server($primary->{id})->current_gtids;
    my $error = $self->_divergence($row);
    $self->_give_up($error) if $error;
    return { winner => $primary->{id}, winner_logs_updates => 1, flavor => $primary->{flavor}, gtids => $gtids };
}

async sub _start ($self, $replica) {
    my $channel = $self->row->{channel};
    return await $self->_fetch_anew($replica) if has_torn_relay_log($self->row);
    my $leaves_gtids = $self->returned->leaves_gtids_to_start($channel);
    await $self->_note_how_it_should_run if $leaves_gtids;
    my $error = $channel->{applier} eq 'stopped' && await failure_of($self->returned->start_applier($channel));
    return await $self->_fetch_anew($replica) if $error && error_code($error) == NO_RELAY_LOG;
    die $error if $error;
    await $replica->start($self->record->{primary});
    return $leaves_gtids && await $self->_return_to_gtids($replica);
}

# Should this be cut short, a monitor gives the replica its GTIDs back.
sub _note_how_it_should_run ($self) {
    my ($row, $memory) = ($self->row, $self->cluster->memory);
    $memory->mark(unsettled => $row->{id}, { $row->{channel}->%*, receiver => 'running', applier => 'running' });
    return $memory->save;
}

async sub _return_to_gtids ($self, $replica) {
    my $row   = $replica->row($self->row);
    my $error = (await failure_of(return_to_gtids($replica, $row->{channel}{received}))) // return;
    die $error if error_kind($error) ne 'deferred';
    await $replica->start($self->record->{primary});
    return $self->note(
        "$row->{id} has much to apply, and replicates by position until a monitor gives it its GTIDs back");
}

# Gives up a relay log that a power cut has torn. Without GTIDs, only MySQL's single applier keeps its place with its rows.
async sub _fetch_anew ($self, $replica) {
    my ($row, $primary) = ($self->row, $self->operation->primary);
    my $channel     = $row->{channel};
    my $knows_place = $channel->{by_gtid} || $row->{flavor} eq 'mysql' && $row->{release} >= 80_000 && !$row->{workers};
    $self->_give_up(
        Regent::Util::Error->new(discard => 'its relay log is damaged, and without GTIDs its place is not certain'))
        if !$knows_place;
    fail(refused =>
            "the relay log of $row->{id} is damaged, and is kept while the primary is closed. Run 'regent reopen' first"
    ) if $primary->{read_only};
    await $self->returned->stop_replication($channel);
    $replica->row({ %$row, channel => { %$channel, source_id => 0 } });
    await $replica->attach(
        $primary->{id},
        { source_has_all => 1 },
        $channel->%{'by_gtid'},
        position => $channel->{executed}
    );
    return $self->log->warning("$row->{id} had a damaged relay log, and fetches it again");
}

# A replica of the second tier may have a former primary's transactions through its own source, of which no promotion's
# record says anything. It may apply them at any moment until it is stopped.
sub _divergence ($self, $row) {
    my ($snapshot, $primary) = ($self->operation->snapshot, $self->operation->primary);
    return if !$primary->{log_updates} || !defined $self->{primary_gtids};
    my ($cluster, $own) = map { +{ $primary->%{'flavor'}, gtids => $_, complete => 1 } } $self->{primary_gtids},
        $row->{gtids};
    my $has_led = sub ($other) {
        is_deposed($snapshot, $other->{id})
            || !gtids($primary, $self->{primary_gtids})->written_by(known($other))->is_empty;
    };
    my @formers = grep { $_ != $primary && $_ != $self->row && known($_)->{server_id} && $has_led->($_) }
        $snapshot->{servers}->@*;
    my $writer = (first { containment($cluster, $own, known($_))->{answer} eq 'no' } @formers) // return;
    return Regent::Util::Error->new(diverged => "it has transactions of $writer->{id} that the primary lacks");
}

sub _give_up ($self, $error) {
    my ($id, $kind) = ($self->row->{id}, error_kind($error));
    my $reason = "$id is not attached: " . error_text($error);
    fail($kind, "$reason. 'regent rejoin $id' tries again; 'regent rejoin $id --reseed' rebuilds it")
        if $kind eq 'replication';
    fail($kind, "$reason. 'regent rejoin $id' tries again") if $kind !~ /\A(?:diverged|discard)\z/;
    my $may_rewind = $kind eq 'diverged' && has_gtids($self->row);
    my $next =
        $may_rewind
        ? "'regent rejoin $id --rewind' shows what it would take back"
        : "'regent rejoin $id --reseed' rebuilds it";
    $self->operation->refuse_for_good($next);
    return fail($kind, "$reason. $next");
}

async sub _move_up ($self, $replica, $source) {
    my $middle = Regent::Operation::Part::Replica->new(
        gate  => $self->gate,
        id    => $source->{id},
        saved => $source->{channel}
    );
    $replica->row($self->row);
    my $journal = sub {
        $self->record->{held_still} = { map { $_->id => $_->saved->{name} } $replica, $middle };
        return $self->operation->save;
    };
    await move_up(
        $replica, $middle, $self->server($self->record->{primary}), $journal,
        check    => $self->operation->checker,
        patience => $self->returned->config->{catch_up_timeout}
    );
    delete $self->record->{held_still};
    return;
}

async sub restart_held_still ($self) {
    my $channels = $self->record->{held_still} // return;
    my $restart  = async sub {
        my ($server) = @_;
        await $self->cluster->lock->log_in($server);
        return await $self->gate->start_replication(
            $server->id,
            { name => $channels->{ $server->id } },
            $self->record->{primary}
        );
    };
    die $_ for grep { defined } await settle_all(map { $restart->($self->server($_)) } keys %$channels);
    return;
}

1;
