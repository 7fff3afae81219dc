package Regent::Position;

use v5.26;
use warnings;
use experimental 'signatures';

# Parses GTID text in the notation of a server's family. Both classes answer to the same methods.

use Exporter 'import';
use Regent::Position::MariaDBList;
use Regent::Position::MySQLSet;

our @EXPORT_OK = qw(gtids);

my %CLASS = (mariadb => 'Regent::Position::MariaDBList', mysql => 'Regent::Position::MySQLSet');

sub gtids ($server, @texts) {
    return $CLASS{ $server->{flavor} }->parse(join ',', grep { defined } @texts);
}

1;
