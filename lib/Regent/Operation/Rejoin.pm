package Regent::Operation::Rejoin;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Attaches a server that has come back: a deposed primary, or a replica that a promotion left behind.
# The record starts with: server, manual, and rewind.

use parent 'Regent::Operation';

use Regent::Decide::Containment 'has_gtids';
use Regent::Operation::Part::Extras;
use Regent::Operation::Part::Rewind;
use Regent::Operation::Part::RowCheck;

use List::Util 'first';
use Regent::Act::Fence;
use Regent::Decide::Return   qw(can_move_up judge_rejoin);
use Regent::Decide::Topology qw(find_primary followers is_up no_primary_text row_of source_of);
use Regent::Observe::Account qw(replication_password working_password);
use Regent::Observe::Restart 'examine_restart';
use Regent::Operation::Part::Follower qw(follow move_up);
use Regent::Operation::Part::Replica;
use Regent::Operation::Part::Rescue;
use Regent::Position 'gtids';
use Regent::Position::File 'reaches';
use Regent::Util::Async qw(failure_of poll settle_all value_within);
use Regent::Util::Error qw(error_kind error_text fail);

# `row` is the server's, `mark` its entry among the deposed or behind, and `promotion` the record of what left it so.
use Class::Tiny qw(snapshot row mark promotion),
    {
    extras    => sub ($self) { Regent::Operation::Part::Extras->new(operation => $self) },
    rewind    => sub ($self) { Regent::Operation::Part::Rewind->new(operation => $self) },
    row_check => sub ($self) { Regent::Operation::Part::RowCheck->new(operation => $self) },
    };

use constant { CHECK_PATIENCE => 3, SEAL_SECONDS => 0.2 };

sub kind          ($self) { return 'rejoin' }
sub steps         ($self) { return qw(lock demote compare take_back reset attach check_rows) }
sub moves_primary ($self) { return 0 }
sub returned      ($self) { return $self->server($self->record->{server}) }

# Decides from the servers as they are now, so an old record can never make it rejoin the current primary.
async sub plan ($self) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    my $snapshot = $self->{snapshot} = await $cluster->snapshot(patience => 3);
    my ($primary, $why) = find_primary($snapshot);
    my $row = $self->{row} = row_of($snapshot, $record->{server});
    fail(refused => no_primary_text($why))       if !$primary;
    fail(refused => "$row->{id} is the primary") if $primary == $row;
    fail(refused => "$_->{id} cannot be reached: $_->{error}. Start it, and run this again")
        for grep { !is_up($_) } $row, $primary;
    $record->{primary} = $primary->{id};
    $self->{primary}   = $primary;

    my $memory = $snapshot->{memory};
    my $mark   = $memory->{deposed}{ $row->{id} } // $memory->{behind}{ $row->{id} };
    fail(refused => "a reseed of $row->{id} was interrupted. Run 'regent rejoin $row->{id} --reseed' again")
        if $mark && $mark->{reseeding};
    $self->{promotion} = $mark && $mark->{operation} && await $cluster->past_operation($mark->{operation});
    $self->{mark}      = $mark;

    # Its positions mean something only for the primary that it replaced, and for that one's replicas.
    my $replaced = ($self->{promotion} // {})->{primary} // '';
    delete $self->{promotion}
        if $replaced ne $row->{id} && ($memory->{deposed}{ $row->{id} } || $replaced ne source_of($row));
    $self->{step_left} = await $self->rewind->step_left;
    return $record->{role} = $self->_role($memory);
}

sub _role ($self, $memory) {
    my ($row, $state) = ($self->row, $self->rewind->state);
    return 'rewound replica' if $state && source_of($row) eq $self->record->{primary} && $state->{stage} eq 'attached';
    return 'former primary' if $memory->{deposed}{ $row->{id} } || !$row->{channel};
    return $state && $state->{stage} ne 'attached' || $self->_is_rewind_ordered ? 'diverged replica' : 'replica';
}

sub _is_rewind_ordered ($self) { return $self->record->{manual} && $self->record->{rewind} }

# For --dry-run.
async sub first_plan ($self) {
    my $role = await $self->plan;
    my %plan = ($self->record->%{qw(server primary role)}, refusals => []);
    return { %plan, actions => ['compare the rows that were rewound with those of the primary'] }
        if $role eq 'rewound replica';
    return \%plan if $role eq 'replica';
    my $judgement = await $self->judge;
    return \%plan                                                 if !$judgement->{refusal};
    return { %plan, (await $self->extras->plan($judgement))->%* } if $judgement->{extra} && $self->record->{rewind};
    my $remedy = $judgement->{extra} ? '--rewind\' shows what it would take back' : '--reseed\' rebuilds it';
    return {
        %plan,
        refusals => [{ code => 'diverged', text => "$judgement->{refusal}. 'regent rejoin $plan{server} $remedy" }]
    };
}

# The place in the server's own binlog at which its successor took over, if that is known.
sub end_of_reign ($self) {
    my $promotion = $self->promotion // return;
    return $promotion->{primary} eq $self->row->{id} && !$promotion->{beyond_end} ? $promotion->{end} : undef;
}

sub channel_name ($self) { return $self->{attached_as} // $self->row->{channel}{name} }

async sub judge ($self) {
    my ($server, $promotion, $row) = ($self->returned, @$self{qw(promotion row)});
    my $mark = $self->{mark} // {};

    # Of a primary that no manager has read, only its present settings can tell how durable it was.
    my $before = ($promotion || $mark)->{last_seen} // {};
    $before = {%$row}                                     if $self->record->{role} eq 'diverged replica';
    $before = $self->rewind->state->{last_seen}           if $self->{step_left};
    $before = { %$row, started_at => 0, binlog => undef } if !$before->{started_at};
    my %found = ((await examine_restart($self->cluster, $row, $before, $mark->{boot_id}))->%*, before => $before);
    $found{replaced} = !$self->{step_left} && await $self->_has_other_history;
    $found{later}    = [] if $self->{step_left};
    my $end  = !$self->{step_left} && $promotion && $promotion->{primary} eq $row->{id} && $promotion->{end};
    my $size = $end && (await $server->binlog_sizes)->{ $end->{file} };

    if ($size) {
        $found{cut_short} = $size < $end->{pos};
        $found{later}     = await $server->transactions_after($found{cut_short} ? { %$end, pos => $size } : $end);
    }

    my $returned = { %$row, (await $server->progress)->%* };
    $returned->{gtids} = $self->rewind->state->{gtids} if ($self->{step_left} // '') eq 'reset';
    my $primary = { $self->{primary}->%*, gtids => await $self->server($self->{primary}{id})->current_gtids };
    return $self->{judgement} = judge_rejoin($returned, $primary, $promotion, %found);
}

async sub step_lock ($self) {
    my $record = $self->record;
    return (undef, 'check_rows')                if (await $self->plan) eq 'rewound replica';
    await $self->extras->refuse_unless_possible if $record->{role} eq 'diverged replica' && !$self->{step_left};
    my $objection = await failure_of($self->gate->clear_to_receive(@$record{qw(server primary)}));
    fail(refused =>
            "$record->{server} is not attached: $objection. If that is not so, run 'regent rejoin $record->{server}'")
        if $objection;
    await $self->take_locks($self->{snapshot}, @$record{qw(server primary)});
    await $self->cluster->lock->confirm(2, map { $self->server($_) } @$record{qw(server primary)});
    return (undef, $record->{role} eq 'replica' ? 'attach' : 'demote');
}

async sub step_demote ($self) {
    my $id = $self->record->{server};
    await Regent::Act::Fence::demote($self->cluster, $id) if !$self->{row}{sealed} || !$self->{row}{read_only};
    await Regent::Act::Fence::clear_host($self->cluster, $id);
    return;
}

async sub step_compare ($self) {
    my ($record, $judgement) = ($self->record, await $self->judge);
    return ("$record->{server} has nothing that the primary lacks", $self->{step_left} // 'attach')
        if !$judgement->{refusal};
    $self->extras->refuse($judgement) if !$judgement->{extra};
    return await $self->extras->keep_and_decide($judgement);
}

async sub step_take_back ($self) {
    my $rewound = $self->record->{rewound};
    my $error   = await failure_of($self->rewind->take_back($self->{judgement}, { proved => !$rewound->{doubt} }));
    die $error if $error && error_kind($error) !~ /\A(?:sql|unexpected_rows)\z/;
    $self->extras->refuse({ refusal => 'its rewind failed: ' . error_text($error) }) if $error;
    return ("$rewound->{transactions} transactions are taken back", has_gtids($self->row) ? 'reset' : 'attach');
}

async sub step_reset ($self) {
    await $self->rewind->reset_gtids;
    return 'its binlog begins afresh, without their GTIDs';
}

async sub step_attach ($self) {
    my ($record, $memory) = ($self->record, $self->memory);
    await($record->{role} eq 'replica' ? $self->_attach_replica : $self->_attach_former_primary);
    $memory->mark($_ => $record->{server}, undef) for qw(deposed behind), $record->{manual} ? 'doubted' : ();
    $self->_note_attached;
    await $self->save;
    return "$record->{server} follows " . ($self->{stays_under} // $record->{primary});
}

sub _note_attached ($self) {
    my $state = $self->rewind->state // return;
    return $self->memory->mark(rewinds => $self->record->{server}, { %$state, stage => 'attached' });
}

# A monitor comes back to one that is far behind. On a verdict against it, a plain rejoin is the operator's word.
async sub step_check_rows ($self) {
    my ($record, $state) = ($self->record, $self->rewind->state // return);
    my $id           = $record->{server};
    my $is_overruled = $state->{flaw} && $record->{manual} && !$record->{rewind};
    my $patience     = $record->{manual} ? $self->returned->config->{catch_up_timeout} : CHECK_PATIENCE;
    my $flaw         = $is_overruled     ? '' : await $self->row_check->flaw($state, $patience);
    if (!defined $flaw) {
        $self->note("$id has not caught up, so its rows are not checked. A monitor does that, or 'regent rejoin $id'")
            if $record->{manual};
        return;
    }
    $self->memory->mark(rewinds => $id, $flaw ? { %$state, flaw => $flaw } : undef);
    await $self->save;
    return $is_overruled ? "$id is trusted on the operator's word" : 'the rows that were touched are as on the primary'
        if !$flaw;
    $record->{final} = 1;
    return fail(refused => "$id is neither promoted nor given reads: $flaw. 'regent rejoin $id --reseed' rebuilds it;"
            . " 'regent rejoin $id' trusts it as it is");
}

# A borrowed server id is given back, with replication stopped, since the server would now skip its own transactions.
async sub undo ($self, $error) {
    my ($record, $server) = ($self->record, $self->returned);
    $record->{final} = 1 if error_kind($error) eq 'replication' && $record->{role} ne 'replica';
    await value_within(SEAL_SECONDS, $self->rewind->seal);
    await $self->_restart_held_still;
    my $borrowed = $record->{borrowed} // return 'undone';
    await $self->cluster->lock->log_in($server);
    return 'undone' if (await $server->read_settings)->{server_id} == $borrowed->{server_id} && !$self->{is_borrowing};
    my $channel = first { $_->{name} eq $borrowed->{channel} } (await $server->channels)->@*;
    await $self->gate->forget_source($server->id, $channel, { source_has_all => 1 }) if $channel;
    await $server->set_number(server_id => $borrowed->{server_id});
    return 'undone';
}

async sub _attach_replica ($self) {
    my ($record, $row, $promotion) = ($self->record, @$self{qw(row promotion)});
    my $own     = $row->{channel}{on_feed} && ($row->{remembered} // {})->{channel} || $row->{channel};
    my $saved   = $promotion               && $promotion->{channels}{ $row->{id} } // $own;
    my $replica = Regent::Operation::Part::Replica->new(gate => $self->gate, id => $row->{id}, saved => $saved);
    if (source_of($row) eq $record->{primary}) {
        await $self->returned->start_applier($row->{channel}) if $row->{channel}{applier} eq 'stopped';
        return await $replica->start($self->record->{primary});
    }
    my $source     = row_of($self->{snapshot}, source_of($row));
    my $is_chained = $source->{channel} && !$row->{channel}{on_feed} && $row->{channel}{receiver} ne 'stopped';
    my $must_move  = $promotion || $record->{manual} || $record->{orphan} || ($self->{mark} // {})->{misled};
    return $self->{stays_under} = $source->{id} if $is_chained && !$must_move;
    return await $self->_move_up($replica, $source) if can_move_up($row, $source, $self->{primary}, $promotion);
    if (!$promotion || $promotion->{winner} ne $record->{primary}) {
        $record->{final} = 1;
        fail(refused =>
                "$row->{id} follows ${\ source_of($row)}, and without GTIDs no position on $record->{primary} is known for it."
                . " 'regent rejoin $row->{id} --reseed' rebuilds it")
            if !$saved->{by_gtid} || !$self->{primary}{log_updates} && !$record->{orphan};
        $promotion = { winner => $record->{primary}, winner_logs_updates => 1, $self->{primary}->%{qw(flavor gtids)} };
        $promotion->{gtids} = await $self->server($record->{primary})->current_gtids;
    }

    # Once it is stopped, nothing else shows that it has to be moved.
    if ($record->{orphan}) {
        $self->memory->mark(behind => $row->{id}, {});
        await $self->memory->save;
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
        check    => sub { $self->check_cancelled },
        patience => $self->returned->config->{catch_up_timeout}
    ));
    await $self->cluster->store->put("history-$promotion->{id}", $promotion) if $error && $promotion->{id};
    $record->{final} = 1 if $error && error_kind($error) =~ /\A(?:diverged|discard)\z/;
    return               if !$error;
    my $next =
        $record->{final} ? "'regent rejoin $row->{id} --reseed' rebuilds it" : "'regent rejoin $row->{id}' tries again";
    return fail(error_kind($error), "$row->{id} is not attached: " . error_text($error) . ". $next");
}

async sub _move_up ($self, $replica, $source) {
    my $middle = Regent::Operation::Part::Replica->new(
        gate  => $self->gate,
        id    => $source->{id},
        saved => $source->{channel}
    );
    $replica->row($self->{row});
    my $journal = sub {
        $self->record->{held_still} = { map { $_->id => $_->saved->{name} } $replica, $middle };
        return $self->save;
    };
    await move_up(
        $replica, $middle, $self->server($self->record->{primary}), $journal,
        check    => sub { $self->check_cancelled },
        patience => $self->returned->config->{catch_up_timeout}
    );
    delete $self->record->{held_still};
    return;
}

async sub _restart_held_still ($self) {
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

async sub _attach_former_primary ($self) {
    my ($record, $server, $promotion, $row) = ($self->record, $self->returned, @$self{qw(promotion row)});
    my $model =
        $record->{role} eq 'diverged replica' ? ($promotion && $promotion->{channels}{ $row->{id} } || $row->{channel})
        : $promotion                          ? $promotion->{channels}{ $promotion->{winner} }
        : first { defined } map({ $_->{channel} } followers($self->{snapshot}, $record->{primary})),
        ($self->{mark} // {})->{channel};
    fail(refused => 'no replica shows how this cluster replicates; attach the server with CHANGE MASTER') if !$model;

    my $replica = Regent::Operation::Part::Replica->new(
        gate  => $self->gate,
        id    => $row->{id},
        saved => Regent::Operation::Part::Replica::modelled_on($model)
    );
    $self->{attached_as} = $model->{name};
    my $password = await replication_password($self->cluster, $self->{snapshot}, $record->{primary});

    my $fetch_own = $self->{judgement}{fetch_own};
    my $by_position =
          !$model->{by_gtid}
        && $record->{role} eq 'former primary'
        && !$fetch_own
        && $promotion
        && $promotion->{winner} eq $record->{primary};
    await $server->demote(seal => 1) if $row->{semisync}{enabled};
    await $server->let_applier_write;

    # A channel that was left on it while it was the primary may stand at GTIDs that its own writes have overtaken.
    my $follows      = source_of($row) eq $record->{primary};
    my $may_be_stale = $follows
        && ($model->{by_gtid} && $row->{channel}{receiver} eq 'stopped'
        || $record->{rewound}
        || $self->{step_left} && $model->{by_gtid});
    return await $replica->start($record->{primary}) if $follows && !$may_be_stale && !$fetch_own;

    $record->{borrowed} = { server_id => $row->{server_id}, channel => $model->{name} } if $fetch_own;
    await $self->save;
    $self->{is_borrowing} = $fetch_own;

    # A winner that was lost before it dropped its channel may still point at the feed.
    my $old_channel = $row->{channel} // first { $_->{on_feed} } $row->{other_channels}->@*;
    await $server->stop_replication($old_channel) if $old_channel;
    await $server->set_semisync({ enabled => 0 });
    await $server->become_acker if $self->{primary}{semisync}{enabled} || $self->memory->data->{owed};
    await $self->gate->adopt_own_gtids($server->id);
    await $server->set_number(server_id => 2**32 - 1 - $row->{server_id}) if $fetch_own;
    await $replica->attach(
        $record->{primary}, { source_has_all => 1 },
        password       => $password,
        other_password => sub { working_password($self->cluster, $self->{snapshot}) },
        by_gtid        => $by_position ? '' : $model->{by_gtid} || 'auto',
        position       => $promotion && $promotion->{position}
    );
    await $self->_fetch_own($replica, $fetch_own) if $fetch_own;
    return;
}

# A server skips events that carry its own id, so it has another until it has got its lost transactions back.
async sub _fetch_own ($self, $replica, $wanted) {
    my ($server, $row) = ($self->returned, $self->{row});
    my $has_them = async sub {
        $self->check_cancelled;
        my $channel = await $replica->channel;
        my $error   = $channel->{applier_error} // $channel->{receiver_error};
        fail(replication => "fetching $wanted failed with error $error->{code}: $error->{text}") if $error;
        return gtids($row, (await $server->progress)->{gtids})->contains(gtids($row, $wanted));
    };
    await poll($server->config->{catch_up_timeout}, $has_them)
        or fail(timeout => "$row->{id} did not fetch $wanted in time");
    await $server->stop_replication($replica->saved);
    await $server->set_number(server_id => $row->{server_id});
    delete $self->record->{borrowed};
    return await $replica->start($self->record->{primary});
}

# After a reset, its GTIDs and positions stand for other transactions than those that the cluster has under them.
async sub _has_other_history ($self) {
    my ($promotion, $row) = @$self{qw(promotion row)};
    return 0 if !$promotion || $promotion->{primary} ne $row->{id};
    return 1 if $promotion->{host}{replaced};
    return $promotion->{end} && !reaches($row->{binlog}, { $promotion->{end}->%*, pos => 4 });
}

1;
