package Regent::Operation::Rejoin;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Attaches a server that has come back: a deposed primary, or a replica that a promotion left behind.
# The record starts with: server, manual, and rewind.

use parent 'Regent::Operation';

use Regent::Act::Fence;
use Regent::Decide::Containment 'has_gtids';
use Regent::Decide::Return 'judge_rejoin';
use Regent::Decide::Rewind 'has_lost_gtids';
use Regent::Decide::Topology qw(find_primary is_up no_primary_text row_of source_of);
use Regent::Observe::Restart 'examine_restart';
use Regent::Operation::Part::Extras;
use Regent::Operation::Part::FormerPrimary;
use Regent::Operation::Part::Rewind;
use Regent::Operation::Part::RowCheck;
use Regent::Operation::Part::Straggler;
use Regent::Position::File 'reaches';
use Regent::Util::Async qw(failure_of value_within);
use Regent::Util::Error qw(error_kind error_text fail);

# `row` is the server's, `mark` its entry among the deposed or behind, and `promotion` the record of what left it so.
# `step_left` is where an earlier rewind of it goes on.
use Class::Tiny qw(snapshot row primary mark promotion judgement step_left),
    {
    extras         => sub ($self) { Regent::Operation::Part::Extras->new(operation => $self) },
    former_primary => sub ($self) { Regent::Operation::Part::FormerPrimary->new(operation => $self) },
    rewind         => sub ($self) { Regent::Operation::Part::Rewind->new(operation => $self) },
    row_check      => sub ($self) { Regent::Operation::Part::RowCheck->new(operation => $self) },
    straggler      => sub ($self) { Regent::Operation::Part::Straggler->new(operation => $self) },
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
    fail(refused => no_primary_text($why))                                                  if !$primary;
    fail(refused => "$row->{id} is the primary. To make it a replica, run 'regent switch'") if $primary == $row;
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
    my $is_attached = $state && source_of($row) eq $self->record->{primary} && $state->{stage} eq 'attached';
    return $self->record->{manual}
        && grep({ $_ eq 'stopped' } $row->{channel}->@{qw(receiver applier)}) ? 'replica' : 'rewound replica'
        if $is_attached;
    return 'former primary' if $memory->{deposed}{ $row->{id} } || !$row->{channel};
    return $state && $state->{stage} ne 'attached' || $self->_is_rewind_ordered ? 'diverged replica' : 'replica';
}

# To order a rejoin is to vouch for the server's data; to order an undrain is not.
sub _is_vouched_for ($self) { return $self->record->{manual} && !$self->record->{undrains} }

sub _is_rewind_ordered ($self) { return $self->record->{manual} && $self->record->{rewind} }

# For --dry-run.
async sub first_plan ($self) {
    my $role = await $self->plan;
    my %plan = ($self->record->%{qw(server primary role)}, refusals => []);
    my $flaw = $self->_overruled_flaw;
    return { %plan,
        warnings =>
            [{ code => 'flawed_rewind', text => $flaw, remedy => 'It will be trusted as it is, and may be promoted' }] }
        if $flaw;
    return { %plan, actions => ['compare the rows that were rewound with those of the primary'] }
        if $role eq 'rewound replica';
    my %attaching = (%plan, actions => ["have it replicate from $plan{primary}"]);
    return \%attaching if $role eq 'replica';
    my $judgement = await $self->judge;
    return \%attaching                                            if !$judgement->{refusal};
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

# More time cannot change the refusal, and `status` shows the command that $advice names.
sub refuse_for_good ($self, $advice) {
    my ($memory, $id) = ($self->memory, $self->record->{server});
    my ($command) = $advice =~ /'(regent [^']+)'/;
    $memory->mark($_ => $id, { $memory->data->{$_}{$id}->%*, next_command => $command })
        for grep { $memory->data->{$_}{$id} } qw(deposed behind);
    return $self->record->{final} = 1;
}

sub channel_name ($self) { return $self->former_primary->channel_name // $self->row->{channel}{name} }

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
    my $size = $end && !$found{replaced} && (await $server->binlog_sizes)->{ $end->{file} };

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
    await(($record->{role} eq 'replica' ? $self->straggler : $self->former_primary)->attach);
    $memory->mark($_ => $record->{server}, undef) for qw(deposed behind), $self->_is_vouched_for ? 'doubted' : ();
    $self->_note_attached;
    await $memory->save;
    await $self->save;
    return "$record->{server} follows " . ($self->straggler->stays_under // $record->{primary});
}

sub _note_attached ($self) {
    my $state = $self->rewind->state // return;
    return $self->memory->mark(rewinds => $self->record->{server}, { %$state, stage => 'attached' });
}

# On a verdict against a rewound server, a plain rejoin is the operator's word.
sub _overruled_flaw ($self) {
    return $self->_is_vouched_for && !$self->record->{rewind} && ($self->rewind->state // {})->{flaw};
}

# A monitor comes back to one that is far behind.
async sub step_check_rows ($self) {
    my ($record, $state) = ($self->record, $self->rewind->state // return);
    my $id           = $record->{server};
    my $is_overruled = $self->_overruled_flaw;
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

async sub undo ($self, $error) {
    my $record = $self->record;
    $record->{final} = 1 if error_kind($error) eq 'replication' && $record->{role} ne 'replica';
    await value_within(SEAL_SECONDS, $self->rewind->seal);
    await $self->straggler->restart_held_still;
    await $self->former_primary->give_back_id;
    return 'undone';
}

# After a reset, its GTIDs and positions stand for other transactions than those that the cluster has under them.
async sub _has_other_history ($self) {
    my ($promotion, $row) = @$self{qw(promotion row)};
    return 1 if has_lost_gtids($self->rewind->state, $row);
    return 0 if !$promotion || $promotion->{primary} ne $row->{id};
    return 1 if $promotion->{host}{replaced};
    return $promotion->{end} && !reaches($row->{binlog}, { $promotion->{end}->%*, pos => 4 });
}

1;
