package Regent::Test::Layout;

use v5.26;
use warnings;
use experimental 'signatures';

# Lays an idle sandbox out as a ring or in tiers, and reads how its channels stand. Servers go by their numbers.

use Exporter 'import';

our @EXPORT_OK = qw(lay_out layout_of);

# %layout: sources ({ replica => source }), writable (a list), sections (added to the config, by section name).
# Regent forgets what it knew.
sub lay_out ($box, %layout) {
    my @databases = (undef, $box->databases);
    my %is_open   = map { $_ => 1 } $layout{writable}->@*;
    $_->sql('STOP SLAVE', 'RESET SLAVE ALL') for $box->databases;
    $databases[$_]->sql('SET GLOBAL read_only = ' . ($is_open{$_} ? 0 : 1)) for 1 .. $#databases;
    for my $number (sort keys $layout{sources}->%*) {
        my ($replica, $source) = @databases[$number, $layout{sources}{$number}];
        $replica->sql('SET GLOBAL gtid_slave_pos = @@gtid_binlog_pos') if $replica->software->is_mariadb;
        $box->attach($replica, $source);
    }
    $box->state_dir->remove_tree;

    my %sections = $box->sections->%*;
    $sections{$_} = { ($sections{$_} // {})->%*, $layout{sections}{$_}->%* } for keys(($layout{sections} // {})->%*);
    local $box->{sections} = \%sections;
    return $box->write_config;
}

# A line for each running server, such as "2 read-only, from 1 as repl, Yes Yes".
sub layout_of ($box) {
    my %number = map { $_->port => $_->options->{server_id} } $box->databases;
    return [map { _line($_, \%number) } grep { $_->pid } $box->databases];
}

sub _line ($database, $number) {
    my $role   = $number->{ $database->port } . ($database->is_writable ? ' writable' : ' read-only');
    my $status = $database->replication              // return $role;
    my $source = $number->{ $status->{Master_Port} } // 'elsewhere';
    return "$role, from $source as $status->{Master_User}, @$status{qw(Slave_IO_Running Slave_SQL_Running)}";
}

1;
