package Regent::Test::ProxySQL::Admin;

use v5.26;
use warnings;
use experimental 'signatures';

# The admin port's statements. What it does not know as its own goes to SQLite, which runs only the first of several.

use Future;
use Regent::Test::ProxySQL::Packet qw(AUTOCOMMIT NO_BACKSLASH_ESCAPES error_packet ok_packet result_packets);

use Class::Tiny qw(tables schema is_broken);

use constant VERSION_TEXT => '2.7.1-stand-in';

# All clients share one SQLite connection, so there are no transactions: ROLLBACK succeeds and undoes nothing.
my $TRANSACTION = qr/BEGIN|START TRANSACTION|COMMIT|ROLLBACK|SET AUTOCOMMIT/i;
my $IGNORED     = qr/\A(?:$TRANSACTION|USE |SET (?:NAMES|character_set_results|SQL_AUTO_IS_NULL))/i;

my %MOVES = (
    (map { ("LOAD $_" => 'memory_to_runtime') } 'TO RUNTIME', 'TO RUN', 'FROM MEMORY', 'FROM MEM'),
    (map { ("SAVE $_" => 'runtime_to_memory') } 'FROM RUNTIME', 'FROM RUN',    'TO MEMORY', 'TO MEM'),
    (map { ("LOAD $_" => 'disk_to_memory') } 'FROM DISK',       'TO MEMORY',   'TO MEM'),
    (map { ("SAVE $_" => 'memory_to_disk') } 'TO DISK',         'FROM MEMORY', 'FROM MEM'),
);

sub status ($) { return AUTOCOMMIT | NO_BACKSLASH_ESCAPES }
sub finish ($) { return }

sub query ($self, $sql, $) {
    my @packets = eval { $self->_run($sql) };
    return Future->done(@packets ? @packets : error_packet(1045, 28_000, 'ProxySQL Admin Error: ' . $@ =~ s/\n\z//r));
}

sub _run ($self, $sql) {
    my $words = join(' ', split ' ', $sql) =~ s/[; ]+\z//r;
    return ok_packet($self->status) if $words =~ $IGNORED || $self->_move(uc $words);
    my $statement = $self->tables->execute($self->_translate($words) // $sql);
    return ok_packet($self->status, $statement->rows) if !$statement->{NUM_OF_FIELDS};
    return result_packets($self->status, $statement->{NAME}, $statement->fetchall_arrayref);
}

sub _move ($self, $words) {
    my ($verb, $module, $direction) = $words =~ /\A(LOAD|SAVE) MYSQL (SERVERS|VARIABLES) (.*)/ or return 0;
    my $move = $MOVES{"$verb $direction"} // return 0;
    $self->tables->$move(lc $module);
    return 1;
}

sub _translate ($self, $words) {
    my $variables = 'SELECT variable_name AS Variable_name, variable_value AS Value FROM global_variables';
    for ($words) {
        return q{SELECT '(ProxySQL Admin Module)'}      if /\ASELECT \@\@version_comment LIMIT 1\z/i;
        return "SELECT '${\ VERSION_TEXT}' AS '$1'"     if /\ASELECT (\@\@version|version\(\))/i;
        return q{SELECT 0 AS 'CONNECTION_ID()'}         if /\ASELECT connection_id\(\)/i;
        return "$variables WHERE variable_name LIKE $1" if /\ASHOW VARIABLES LIKE (.*)/i;
        return $self->_assignment($1, $2)               if /\ASET ([^=]+?) ?= ?(.*)/i;
        return "SELECT variable_value AS '\@\@$1' FROM global_variables WHERE variable_name = '$1'"
            if /\ASELECT \@\@([\w-]+)\z/i;
    }
    return;
}

sub _assignment ($self, $name, $value) {
    die "ERROR: Unknown global variable: '$name'.\n" if !exists $self->tables->runtime->variables->{$name};
    return "UPDATE global_variables SET variable_value = $value WHERE variable_name = '$name'";
}

1;
