package Regent::Server::Activity;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What a server's clients are doing, and the locks with which they hold its applier up.

use parent 'Regent::Server::Session';

use Regent::Util::Async qw(background failure_of now);
use Regent::Util::Error 'error_code';

use constant LOCK_WAIT_TIMEOUT => 1205;

# Over the side connection: it is asked for when the server stalls.
sub sessions ($self) {
    return $self->side_rows($self->dialect->sessions_sql . ' WHERE ' . $self->dialect->client_condition);
}

async sub newest_session ($self) {
    return (await $self->rows('SELECT MAX(id) AS id FROM information_schema.processlist'))->[0]{id};
}

# The port from which the server sees this manager connect.
async sub client_port ($self) {
    my $own = await $self->rows('SELECT host AS host FROM information_schema.processlist WHERE id = CONNECTION_ID()');
    return ($own->[0]{host} =~ /:(\d+)\z/a)[0];
}

# What clients are doing, as far as the server keeps track: see Regent::Decide::Switch::blockers.
async sub activity ($self) {
    my $dialect  = $self->dialect;
    my %is_own   = map { $_ => 1 } $self->own_ids;
    my $sessions = await $self->rows($dialect->sessions_sql . ' WHERE ' . $dialect->client_condition);
    my $open     = await $self->rows($dialect->transactions_sql);
    my %activity =
        (sessions => [grep { !$is_own{ $_->{id} } } @$sessions], transactions => { map { $_->{id} => $_ } @$open });
    for my $sql ($dialect->write_locks_sql) {
        $activity{locks}{ $_->{id} } = $_->{name} for (await $self->rows($sql)->else_done([]))->@*;
    }
    my $history = await $self->rows($dialect->statements_sql)->else_done([]);
    push $activity{statements}{ $_->{id} }->@*, $_->{statement} for @$history;
    return { %activity, locked_tables => $activity{locks} ? [] : await $self->_locked_tables };
}

# Without lock instrumentation, MariaDB shows a table lock only to a statement that runs into it.
async sub _locked_tables ($self) {
    return [] if !$self->dialect->can('try_table_sql');
    my $in_use = await $self->rows('SHOW OPEN TABLES WHERE In_use > 0');
    my @locked;
    for my $table (@$in_use) {
        my $error = await failure_of($self->rows($self->dialect->try_table_sql(@$table{qw(Database Table)})));
        push @locked, "$table->{Database}.$table->{Table}" if $error && error_code($error) == LOCK_WAIT_TIMEOUT;
    }
    return \@locked;
}

# What keeps a replica from applying anything now, if something does. That nothing does is believed for $age.
async sub obstacle ($self, $age = 0) {
    return '' if $age && now < ($self->{unobstructed_at} // -$age) + $age;
    my $obstacle = await $self->_find_obstacle;
    $self->{unobstructed_at} = $obstacle ? undef : now;
    return $obstacle;
}

async sub _find_obstacle ($self) {
    my $dialect = $self->dialect;
    my $trial =
        $dialect->can('try_write_lock_sql') && background(failure_of($self->rows($dialect->try_write_lock_sql)));
    my $found = (await $self->rows_beside(side => $dialect->obstacle_sql)->else_done([]))->[0] // {};
    return "session $found->{holder} holds the global read lock or the backup lock" if $found->{holder};
    return 'its applier is ' . lcfirst $found->{state}                              if $found->{state};
    my $error = $trial && await $trial;
    return $error
        && error_code($error) == LOCK_WAIT_TIMEOUT ? 'a session holds the global read lock, as a backup does' : '';
}

# An applier that waits for a row lock shows only among InnoDB's transactions, which are too costly to list each round.
async sub row_lock_obstacle ($self) {
    my $waiting = await $self->rows($self->dialect->row_lock_wait_sql)->else_done([]);
    return @$waiting ? 'its applier is waiting for a row lock' : '';
}

1;
